// Device memory is a range of addresses that the host cannot touch. Its bytes lie elsewhere.
#pragma once
#include "access.h"

namespace rig {

constexpr size_t DEVICE_CAPACITY = size_t(80) << 30;

void* allocate_device(size_t size);  // null if it does not fit
Span free_device(void* start);
bool is_device(const void* address);

void* allocate_pinned(size_t size);
Span free_pinned(void* start);
void pin(Span span);
void unpin(void* start);
bool is_pinned(const void* address);

// Where the runtime finds the bytes of any address.
char* bytes_at(uintptr_t address);
void fill(Span span, int byte);

// A host access is reported, and then let through. This arms the trap again.
void close_device_memory();

}  // namespace rig
