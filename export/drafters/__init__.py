"""The sources of guesses that --draft names, and where their weights come from."""
