#include "memory.h"

#include <algorithm>
#include <cstring>
#include <string>

namespace {

u8* host(u64 address) { return reinterpret_cast<u8*>(address); }

// Calls visit(line's address, offset in the line, offset in the access, bytes) for each line of an access.
template <class Visit>
void for_each_line(u64 address, u32 size, Visit visit) {
  for (u32 done = 0; done < size;) {
    const u32 offset = (address + done) % kLineBytes;
    const u32 count = std::min<u32>(size - done, kLineBytes - offset);
    visit(address + done - offset, offset, done, count);
    done += count;
  }
}

void clean(u64 line_address, CacheLine& line, u32 first = 0, u32 count = kLineBytes) {
  if (line.dirty.none()) return;
  for (u32 byte = first; byte < first + count; byte++) {
    if (line.dirty[byte]) host(line_address)[byte] = line.bytes[byte];
    line.dirty[byte] = false;
  }
}

// A line lies within one page, so all of it can be read if a tensor holds any of it.
void fill(u64 line_address, CacheLine& line) {
  if (line.dirty.none()) {
    std::memcpy(line.bytes, host(line_address), kLineBytes);
  } else {
    for (u32 byte = 0; byte < kLineBytes; byte++) {
      if (!line.dirty[byte]) line.bytes[byte] = host(line_address)[byte];
    }
  }
  line.filled = true;
}

}  // namespace

Memory::Memory(const GridLaunch& launch)
    : ranges_(launch.ranges, launch.range_count), weak_(launch.weak_memory), xcds_(launch.xcds) {}

bool Memory::holds(u64 start, u64 end) const {
  const auto next = std::ranges::upper_bound(ranges_, start, {}, &Range::start);
  return next != ranges_.begin() && start < end && end <= next[-1].end;
}

void Memory::check(u64 address, u32 size) const {
  if (holds(address, address + size)) return;
  const auto next = std::ranges::upper_bound(ranges_, address, {}, &Range::start);
  const u64 past = next == ranges_.begin() ? ~u64(0) : address + size - next[-1].end;
  const u64 before = next == ranges_.end() ? ~u64(0) : next->start - address;
  const Range& nearest = past <= before ? next[-1] : *next;
  throw Fault("an access of " + std::to_string(size) + " bytes is outside every tensor: it is at offset " +
              std::to_string(i64(address - nearest.start)) + " of the nearest, which has " +
              std::to_string(nearest.end - nearest.start) + " bytes");
}

const u8* Memory::read_through(Cache& inner, Cache& l2, u64 line_address) {
  CacheLine& line = inner[line_address];
  if (!line.filled) {
    CacheLine& outer = l2[line_address];
    if (!outer.filled) fill(line_address, outer);
    std::memcpy(line.bytes, outer.bytes, kLineBytes);
    line.filled = true;
  }
  return line.bytes;
}

// Before an access that goes to memory: the XCD's own stores to these bytes get there first.
void Memory::bypass(const Port& port, u64 address, u32 size) {
  Cache& l2 = xcds_[port.xcd].l2;
  for_each_line(address, size, [&](u64 line_address, u32 offset, u32, u32 count) {
    if (const auto found = l2.find(line_address); found != l2.end()) {
      clean(line_address, found->second, offset, count);
      found->second.filled = false;
    }
  });
}

void Memory::load(Port& port, u64 address, void* to, u32 size, bool device_scope) {
  if (!weak_ || device_scope) {
    bypass(port, address, size);
    std::memcpy(to, host(address), size);
    return;
  }
  for_each_line(address, size, [&](u64 line_address, u32 offset, u32 done, u32 count) {
    const u8* line = read_through(port.l1, xcds_[port.xcd].l2, line_address);
    std::memcpy(static_cast<u8*>(to) + done, line + offset, count);
  });
}

void Memory::load_scalar(const Port& port, u64 address, void* to, u32 size) {
  Xcd& xcd = xcds_[port.xcd];
  for_each_line(address, size, [&](u64 line_address, u32 offset, u32 done, u32 count) {
    const u8* line = weak_ ? read_through(xcd.scalar, xcd.l2, line_address) : host(line_address);
    std::memcpy(static_cast<u8*>(to) + done, line + offset, count);
  });
}

void Memory::store(Port& port, u64 address, const void* from, u32 size, bool device_scope) {
  const bool to_memory = !weak_ || device_scope;
  if (to_memory) {
    bypass(port, address, size);
    std::memcpy(host(address), from, size);
  }
  for_each_line(address, size, [&](u64 line_address, u32 offset, u32 done, u32 count) {
    const u8* bytes = static_cast<const u8*>(from) + done;
    if (const auto own = port.l1.find(line_address); own != port.l1.end()) {
      std::memcpy(own->second.bytes + offset, bytes, count);
    }
    if (to_memory) return;
    CacheLine& line = xcds_[port.xcd].l2[line_address];
    std::memcpy(line.bytes + offset, bytes, count);
    for (u32 byte = offset; byte < offset + count; byte++) line.dirty[byte] = true;
  });
}

u32& Memory::word_for_atomic(const Port& port, u64 address) {
  bypass(port, address, 4);
  return *reinterpret_cast<u32*>(address);
}

std::vector<u64> Memory::dirty_lines(const Port& port) const {
  std::vector<u64> lines;
  for (const auto& [line_address, line] : xcds_[port.xcd].l2) {
    if (line.dirty.any()) lines.push_back(line_address);
  }
  return lines;
}

void Memory::write_back(const Port& port, std::span<const u64> lines) {
  Cache& l2 = xcds_[port.xcd].l2;
  for (const u64 line_address : lines) {
    if (const auto found = l2.find(line_address); found != l2.end()) clean(line_address, found->second);
  }
}

void Memory::invalidate(Port& port) {
  port.l1.clear();
  Cache& l2 = xcds_[port.xcd].l2;
  std::erase_if(l2, [](const auto& entry) { return entry.second.dirty.none(); });
  for (auto& [line_address, line] : l2) line.filled = false;
}

void Memory::write_back_everything() {
  for (Xcd& xcd : xcds_) {
    for (auto& [line_address, line] : xcd.l2) clean(line_address, line);
  }
}
