"""The checks of `atomlike doctor`, and the ahead-of-time compilation of `atomlike kernels`."""
