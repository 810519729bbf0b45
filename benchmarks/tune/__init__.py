"""Finding the fastest tiles for this GPU, on the shapes of the benchmark families."""
