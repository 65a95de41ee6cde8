"""The number formats of a product's operands, one module each. The product's kernels are compiled for one.

A *run* is one row of A, or one column of B, within a block of the depth. It is packed as 32-bit words, each
of which holds one number, or two or four that are neighbours along the depth. A module has:

    PER_WORD          the numbers in a word
    HEADER_WORDS      words ahead of each run, for the format's own use
    STEP              the words that a tile takes at once: up to 2 by `add_products`, and a third as float32
    TILE_ROWS         the most rows of sums that leave enough registers for the operands
    FETCHES_AHEAD     whether the next block of A fits in the cache beside this one and B
    pack              copy a block into a Layout
    join_neighbours   for `packing.copy`: WIDTH words from PER_WORD vectors that follow each other in memory
    join_rows         the same, from vectors that lie one above the other
    add_products      sums + a's words times a panel's
    finish            the sums as floats

One that runs on AMX has TILE_DEPTH, the words that `add_to_square` and `add_to_band` take, and a TILE_ROWS
of 32. The formats that scale their runs have a little more, for scaling.py.
"""
