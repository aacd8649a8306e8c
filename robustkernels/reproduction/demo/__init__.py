"""What `robustkernels demo` trains and measures."""
