"""The ways to get a low-bit model, and what it gains as it is loaded."""
