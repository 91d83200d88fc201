"""From a checkpoint's tensors to stored matrices: a change of basis, then rounding."""
