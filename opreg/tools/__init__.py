"""What is generated from the registry: the command line, stubs and reference pages."""
