"""The Ray actors, thin shells around the library, and the coordinator's handles on them."""
