"""Turns a model into a fast function from images to outputs and input gradients."""
