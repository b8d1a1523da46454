"""Packed weights on any device. Each kind of device has back ends, which a probe chooses among."""
