"""One module for each family of commands. main.py imports only the one that is called."""
