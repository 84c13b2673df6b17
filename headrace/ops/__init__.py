"""The fused decoder's operations, and the back ends that implement them."""
