"""Policy distillation: a small decision tree that is worth nearly as much as a given policy."""
