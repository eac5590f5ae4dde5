"""Times the kernels against PyTorch at the shapes of real models, after comparing results."""
