"""Commands that only combine the other packages."""
