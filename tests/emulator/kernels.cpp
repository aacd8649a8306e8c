// The real CUDA source, built by the host compiler against this folder's cuda/primitives.h.
#include "cuda/backend.cu"
