"""``python -m fastrobust``, which is how torchrun starts the command."""

from fastrobust.cli.main import main

if __name__ == "__main__":
    main()
