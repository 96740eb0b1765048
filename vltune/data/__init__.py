"""Reading datasets into samples, splitting them, and loading their images, videos and batches."""
