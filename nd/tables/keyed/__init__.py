"""Tables whose rows come as their ids do: keyed ones, and those in files."""
