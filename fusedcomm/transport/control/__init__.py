"""Messages between ranks outside any collective: set-up, and finding the rank at fault."""
