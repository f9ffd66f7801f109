"""Host memory that stands for a GPU's: full of junk at first, and between guards."""

import ctypes
import mmap

# Repeated, it is a huge int and a huge finite float, which no comparison hides as it would a NaN.
JUNK = 0x6B
_GUARD_BYTES = 1 << 20
_ALIGNMENT = 16  # the widest load's; a GPU's 256 would leave more bytes that can be read unnoticed
_NO_ACCESS = 0

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class DeviceFault(Exception):
    pass


class Allocation:
    """It ends at pages that may not be touched. What rounding leaves on each side must stay junk."""

    def __init__(self, nbytes):
        room = _round_up(nbytes, mmap.PAGESIZE)
        self._mapping = mmap.mmap(-1, room + 2 * _GUARD_BYTES, flags=mmap.MAP_PRIVATE)
        first = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping)) + _GUARD_BYTES
        ctypes.memset(first, JUNK, room)
        for guard in (first - _GUARD_BYTES, first + room):
            assert _protect(guard, _GUARD_BYTES, _NO_ACCESS) == 0
        self.start = first + room - _round_up(nbytes, _ALIGNMENT)
        self.stop = self.start + nbytes
        self._margins = [(first, self.start - first), (self.stop, first + room - self.stop)]

    def check_margins(self):
        if any(ctypes.string_at(start, length).count(JUNK) != length for start, length in self._margins):
            raise DeviceFault(f"a write just outside an allocation of {self.stop - self.start} bytes")


class Memory:
    def __init__(self):
        self._allocations = {}

    def allocate(self, nbytes):
        allocation = Allocation(nbytes)
        self._allocations[allocation.start] = allocation
        return allocation.start

    def free(self, address):
        """The memory lasts as long as the result does."""
        return self._allocations.pop(address)

    def holds(self, address, nbytes):
        """False for ordinary host memory. A range that only starts in an allocation is a fault."""
        for each in list(self._allocations.values()):
            if each.start <= address <= each.stop:
                if address + nbytes > each.stop:
                    raise DeviceFault(f"{nbytes} bytes are used where {each.stop - address} are allocated")
                return True
        return False

    def require(self, address, nbytes):
        if not self.holds(address, nbytes):
            raise DeviceFault(f"{address:#x} is not the GPU's memory")

    def check_margins(self):
        for allocation in list(self._allocations.values()):
            allocation.check_margins()


def _round_up(value, unit):
    return -(-value // unit) * unit
