"""`python -m einloom`."""

from einloom._cli.main import main

if __name__ == "__main__":
    main()
