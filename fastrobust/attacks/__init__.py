"""One search driver, and the attacks that configure it."""
