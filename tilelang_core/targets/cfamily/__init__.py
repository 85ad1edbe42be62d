"""Source emission for the languages that descend from C++. CUDA and HIP are dialects of it."""
