/* Preloaded into the runner, this appends all the logits that LiteRT-LM samples from to /rig/logits.

   The C API gives no logits, and the library exports nothing else. So the CPU sampler's table of virtual methods is found
   through its type's name, and its first method is replaced. The logits are in the one aligned block that the method's
   first argument leads to. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#define SAMPLER "N6litert2lm11TopPSamplerE"
#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

enum { MAX_BLOCKS = 1 << 16, WRAPPER_WORDS = 4, BUFFER_WORDS = 64 };

static uintptr_t (*sample)(void *, void *, void *, void *, void *, void *, void *, void *);
static struct {
    uintptr_t start;
    uint64_t size;
} blocks[MAX_BLOCKS];
static int allocated;

int posix_memalign(void **block, size_t alignment, size_t size) {
    int failed = NEXT(posix_memalign)(block, alignment, size);
    int index = __atomic_fetch_add(&allocated, 1, __ATOMIC_RELAXED);
    if (index >= MAX_BLOCKS) abort();
    blocks[index].start = (uintptr_t)*block;
    blocks[index].size = size;
    return failed;
}

static void append(const char *path, const void *data, size_t size) {
    int file = open(path, O_WRONLY | O_APPEND | O_CREAT, 0666);
    if (write(file, data, size) != size) abort();
    close(file);
}

static int is_mapped(uintptr_t address) { return !msync((void *)(address & ~4095ul), 1, MS_ASYNC); }

/* A record is a count, and that many floats. */
static void record(uintptr_t **wrapper) {
    for (uintptr_t **buffer = wrapper; buffer < wrapper + WRAPPER_WORDS; buffer++) {
        for (uintptr_t *word = *buffer; word < *buffer + BUFFER_WORDS && is_mapped((uintptr_t)word); word++) {
            for (int index = allocated - 1; index >= 0; index--) {
                if (blocks[index].start != *word) continue;
                uint64_t count = blocks[index].size / sizeof(float);
                append("/rig/logits", &count, sizeof count);
                append("/rig/logits", (void *)*word, count * sizeof(float));
                return;
            }
        }
    }
    abort();
}

/* It passes on every register that may hold an argument. */
static uintptr_t record_and_sample(void *sampler, void *logits, void *c, void *d, void *e, void *f, void *g, void *h) {
    record(logits);
    return sample(sampler, logits, c, d, e, f, g, h);
}

static void *find(const struct dl_phdr_info *library, const void *bytes, size_t size) {
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++) {
        void *start = (void *)(library->dlpi_addr + part->p_vaddr);
        void *found = part->p_type == PT_LOAD ? memmem(start, part->p_filesz, bytes, size) : NULL;
        if (found) return found;
    }
    abort();
}

/* A type's information has a pointer to its name after one word, and its table begins after a pointer to that. */
static int replace_method(struct dl_phdr_info *library, size_t size, void *unused) {
    if (!strstr(library->dlpi_name, "liblitert-lm")) return 0;
    void *name = find(library, SAMPLER, sizeof SAMPLER);
    void *type = (void **)find(library, &name, sizeof name) - 1;
    void **method = (void **)find(library, &type, sizeof type) + 3; /* past the two destructors */
    mprotect((void *)((uintptr_t)method & ~4095ul), 4096, PROT_READ | PROT_WRITE);
    sample = *method;
    *method = record_and_sample;
    return 1;
}

void *dlopen(const char *path, int flags) {
    void *library = NEXT(dlopen)(path, flags);
    if (!sample) dl_iterate_phdr(replace_method, NULL);
    return library;
}

/* qemu has no core with SME and without SME2, so RIG_HIDDEN_HWCAP2 keeps features from the library. */
unsigned long getauxval(unsigned long key) {
    const char *hidden = key == AT_HWCAP2 ? getenv("RIG_HIDDEN_HWCAP2") : NULL;
    return NEXT(getauxval)(key) & ~(hidden ? strtoul(hidden, NULL, 0) : 0);
}
