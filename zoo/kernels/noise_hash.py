"""The constants of the 32-bit hash behind Gumbel noise, which must be equal on every device.

For each half of the 64-bit seed, the hash adds that half and applies the xorshift-multiply rounds. The multipliers are
the golden ratio and those of MurmurHash3's finalizer, written as signed integers.
"""

TOKEN_MULTIPLIER = 0x9E3779B9 - 2**32
HASH_ROUNDS = ((16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32))
MAX_UNIFORM = 1 - 2.0**-24  # The largest float32 below 1.
