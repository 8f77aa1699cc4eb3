// Runs a kernel's threads as fibers, a block at a time, and checks each of their accesses to memory.
// Kernels are compiled with -fsanitize=kernel-address, which makes g++ call the __asan functions below.

#include <cstdint>
#include <cstdio>
#include <cstring>

struct Index { unsigned x; };
struct Place { Index thread, block, threads, blocks; };
struct Offer { uint64_t words[3]; };
extern "C" { Place place; }

struct Launch {
    void (*entry)(const void*);
    const char *words, *module_start, *module_end;
    const char *heap, *heap_end;
    const uint16_t* valid;  // for each granule of the heap, how many of its first bytes are allocated
    int64_t word_bytes, blocks, threads, backwards;
};

namespace {

const int MOST_THREADS = 1024, STACK_BYTES = 64 << 10, GRANULE = 256;

struct Barrier { unsigned arrived, generation; };
struct Fiber { void* stack_pointer; const unsigned* generation; unsigned awaited; bool done; };

alignas(16) char stacks[MOST_THREADS][STACK_BYTES];
Fiber fibers[MOST_THREADS];
Barrier of_block, of_warps[MOST_THREADS / 32];
Offer lanes[MOST_THREADS / 32][2][32];
const Launch* current;
void* scheduler;
char fault[256];

// Saves the registers that a callee must keep, and goes on where another stack stopped.
extern "C" void switch_stack(void** from, void* to);
asm(".text\nswitch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

void yield() { switch_stack(&fibers[place.thread.x].stack_pointer, scheduler); }

void fail(const char* what, const void* address) {
    snprintf(fault, sizeof fault, "%s at %p, in thread %u of block %u", what, address, place.thread.x, place.block.x);
    yield();
}

void start_thread() {
    current->entry(current->words);
    fibers[place.thread.x].done = true;
    yield();
}

void wait(Barrier& barrier, unsigned count) {
    Fiber& fiber = fibers[place.thread.x];
    fiber.generation = &barrier.generation, fiber.awaited = barrier.generation + 1;
    if (++barrier.arrived == count) barrier.arrived = 0, barrier.generation++;
    yield();
}

bool within(const char* address, const void* start, const void* end) { return address >= start && address < end; }

void check(const char* address, int64_t size) {
    const char* own_stack = stacks[place.thread.x];
    if (within(address, own_stack, own_stack + STACK_BYTES) || within(address, &place, &place + 1)) return;
    if (within(address, current->module_start, current->module_end)) return;
    if (within(address, current->words, current->words + current->word_bytes)) return;
    if (!within(address, current->heap, current->heap_end)) return fail("an access outside this GPU's memory", address);
    const int64_t offset = address - current->heap;
    if (offset % size) return fail("a misaligned access", address);
    if (offset % GRANULE + size > current->valid[offset / GRANULE]) fail("an access out of bounds or after free", address);
}

// Each warp runs as far as it can before the next, so that a missing __syncthreads gives a wrong result.
bool run_block() {
    const unsigned threads = current->threads;
    of_block = {}, memset(of_warps, 0, sizeof of_warps);
    for (unsigned t = 0; t < threads; t++) {
        void** top = (void**)(stacks[t] + STACK_BYTES);
        top[-2] = (void*)start_thread;
        fibers[t] = {top - 8, nullptr, 0, false};
    }
    for (unsigned left = threads; left;) {
        bool moved = false;
        for (unsigned warp = 0; warp < threads; warp += 32) {
            for (bool again = true; again;) {
                again = false;
                for (unsigned i = warp; i < warp + 32 && i < threads; i++) {
                    Fiber& fiber = fibers[place.thread.x = current->backwards ? threads - 1 - i : i];
                    if (fiber.done || (fiber.generation && *fiber.generation < fiber.awaited)) continue;
                    switch_stack(&scheduler, fiber.stack_pointer);
                    if (fault[0]) return false;
                    left -= fiber.done, moved = again = true;
                }
            }
        }
        if (!moved) return !snprintf(fault, sizeof fault, "threads of block %u wait at different barriers", place.block.x);
    }
    return true;
}

}  // namespace

extern "C" {

const char* run(const Launch* launch) {
    current = launch, fault[0] = 0;
    place.threads.x = launch->threads, place.blocks.x = launch->blocks;
    for (int64_t block = 0; block < launch->blocks; block++) {
        place.block.x = launch->backwards ? launch->blocks - 1 - block : block;
        if (!run_block()) return fault;
    }
    return nullptr;
}

void __syncthreads() { wait(of_block, place.threads.x); }

const Offer* meet(const Offer* own, unsigned mask) {
    if (mask != ~0u) fail("a shuffle with a partial mask", nullptr);
    const unsigned warp = place.thread.x / 32, lane = place.thread.x % 32;
    Offer* offers = lanes[warp][of_warps[warp].generation % 2];
    offers[lane] = *own;
    wait(of_warps[warp], 32);
    return offers;
}

// From -fsanitize=alignment, which also sees a wide access that g++ has split up, and one in shared memory.
void __ubsan_handle_type_mismatch_v1(void*, const void* address) { fail("a misaligned access", address); }

#define CHECKS(size) \
    void __asan_load##size##_noabort(const char* address) { check(address, size); } \
    void __asan_store##size##_noabort(const char* address) { check(address, size); }
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)
void __asan_loadN_noabort(const char* address, int64_t size) { check(address, 1), check(address + size - 1, 1); }
void __asan_storeN_noabort(const char* address, int64_t size) { __asan_loadN_noabort(address, size); }

}
