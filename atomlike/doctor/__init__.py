"""What `atomlike doctor` and `atomlike kernels` look at."""
