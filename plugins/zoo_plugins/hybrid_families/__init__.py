"""The hub's model types that use the parts in `zoo_plugins.mixers`, written in the tables of `zoo_plugins.families`."""
