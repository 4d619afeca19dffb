"""The checkpoints and the working files of tables that are keyed, or have a path."""
