"""Every private name of torch, Lightning and transformers that lipreg relies on. Tests fail if one changes."""
