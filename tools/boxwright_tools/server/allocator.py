"""Has glibc reuse the memory of freed pictures, where it would fault in new pages for each request."""

TOP_PAD_BYTES = 128 << 20
MMAP_THRESHOLD_BYTES = 32 << 20

# A value of GLIBC_TUNABLES. A glibc that lacks one of them ignores it.
TUNABLES = ":".join(
    [
        f"glibc.malloc.top_pad={TOP_PAD_BYTES}",
        f"glibc.malloc.mmap_threshold={MMAP_THRESHOLD_BYTES}",
        "glibc.malloc.hugetlb=1",
    ]
)
