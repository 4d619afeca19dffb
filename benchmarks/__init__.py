"""Times opreg beside its peers. `make benchmark` runs it all."""
