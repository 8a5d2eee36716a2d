"""Number formats, scale rules and schemes, and the plain torch reference that the kernels are held to."""
