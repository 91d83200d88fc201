/* The system's calls of runner.h, for Android, Linux and macOS. */
#ifdef __ANDROID__
#include "bionic.h"
#else
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#ifdef __APPLE__
#include <libproc.h>
#else
#include <sys/prctl.h>
#endif
#include "runner.h"
#endif

#ifdef __APPLE__
#define CLOCK CLOCK_MONOTONIC_RAW
#define AWAKE_CLOCK CLOCK_UPTIME_RAW
#define MAXRSS_UNIT 1
#else
#define CLOCK CLOCK_BOOTTIME /* the clock of the phone's own Perfetto traces */
#define AWAKE_CLOCK CLOCK_MONOTONIC
#define MAXRSS_UNIT 1024
#endif

static int events, child;

static int64_t clock_us(int clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

int64_t now_us(void) { return clock_us(CLOCK); }

int64_t slept_us(void) {
    for (;;) { /* read both clocks again if this thread was descheduled between them */
        int64_t before = clock_us(AWAKE_CLOCK), now = now_us();
        if (clock_us(AWAKE_CLOCK) - before < 1000) return now > before ? now - before : 0;
    }
}

void sleep_ms(int ms) { usleep((unsigned)ms * 1000); }

void *allocate(size_t size) {
    void *block = malloc(size);
    if (!block) abort();
    return block;
}

void release(void *block) { free(block); }

void print_error(const char *text) { (void)!write(2, text, length(text)); }

int64_t read_file(const char *name, char *buffer, size_t capacity) {
    int file = open(name, O_RDONLY);
    if (file < 0) return UNKNOWN;
    int64_t size = read(file, buffer, capacity);
    close(file);
    return size;
}

int64_t file_size(const char *name) {
    int file = open(name, O_RDONLY);
    if (file < 0) return UNKNOWN;
    int64_t size = lseek(file, 0, SEEK_END);
    close(file);
    return size;
}

bool open_events(void) { return (events = open("events", O_WRONLY | O_CREAT | O_APPEND, 0644)) >= 0; }

void append_event(const char *line, size_t size) { (void)!write(events, line, size); }

static int channel;

void open_channel(void) {
    channel = dup(1);
    dup2(2, 1);
}

int64_t read_channel(char *buffer, size_t capacity, int wait_ms) {
    struct pollfd input = {0, POLLIN, 0};
    if (poll(&input, 1, wait_ms) <= 0) return 0;
    int64_t size = read(0, buffer, capacity);
    return size > 0 ? size : UNKNOWN;
}

void write_channel(const char *line, size_t size) {
    static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&writing);
    for (int64_t written; size; line += written, size -= (size_t)written) {
        if ((written = write(channel, line, size)) < 0) _exit(0);
    }
    pthread_mutex_unlock(&writing);
}

static union {
    char bytes[1 << 20];
    uint64_t words[1 << 17];
} block;

int append(const char *piece, const char *file) {
    char *buffer = block.bytes;
    int from = open(piece, O_RDONLY), to = open(file, O_WRONLY | O_APPEND);
    int64_t size = from < 0 || to < 0 ? -1 : 1;
    while (size > 0 && (size = read(from, buffer, sizeof block)) > 0) {
        for (int64_t done = 0, written; done < size; done += written) {
            if ((written = write(to, buffer + done, (size_t)(size - done))) < 0) size = -1;
        }
    }
    if (size < 0) perror(file);
    return size < 0;
}

/* Adds a word to a checksum. Each operation is invertible, so a change to any one word always changes the result. */
static uint64_t mix(uint64_t sum, uint64_t word) {
    sum = (sum ^ word) * 0x9e3779b97f4a7c15u;
    return sum << 31 | sum >> 33;
}

int checksum(const char *name) {
    int file = open(name, O_RDONLY);
    uint64_t lanes[4] = {1, 2, 3, 4}, total = 0; /* four sums, because one would wait for each multiplication */
    int64_t size = file < 0 ? -1 : 1;
    while (size > 0 && (size = read(file, block.bytes, sizeof block)) > 0) {
        size_t padded = ((size_t)size + 31) / 32 * 32;
        memset(block.bytes + size, 0, padded - (size_t)size);
        for (size_t word = 0; word < padded / 8; word += 4) {
            for (size_t lane = 0; lane < 4; lane++) lanes[lane] = mix(lanes[lane], block.words[word + lane]);
        }
        total += (uint64_t)size;
    }
    if (size < 0) {
        perror(name);
        return 1;
    }
    close(file);
    unsigned long long sum = mix(mix(mix(mix(0, lanes[0]), lanes[1]), lanes[2]), lanes[3]);
    size = snprintf(block.bytes, sizeof block, "%016llx %llu %s\n", sum, (unsigned long long)total, name);
    return write(1, block.bytes, (size_t)size) != size;
}

void *open_library(const char *path) {
#ifdef __GLIBC__
    /* Mesa's compiled shaders look for maths functions in the program itself, and crash when there are none. */
    dlopen("libm.so.6", RTLD_NOW | RTLD_GLOBAL);
#endif
    return dlopen(path, RTLD_NOW);
}

void *find_symbol(void *library, const char *name) { return dlsym(library, name); }

const char *library_error(void) { return dlerror(); }

void start_thread(void *(*run)(void *)) {
    pthread_t thread;
    pthread_create(&thread, NULL, run, NULL);
}

int64_t start_child(char **argv) {
    setsid(); /* the job goes on when the link drops, but not when adbd restarts: init kills its whole cgroup */
    if ((child = fork())) return child;
#ifndef __APPLE__
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* adbd's children are nearly exempt from the kernel's out-of-memory killer, which would kill apps instead. */
    int score = open("/proc/self/oom_score_adj", O_WRONLY);
    (void)!write(score, "1000", 4);
    close(score);
#endif
    execv(argv[0], argv);
    perror(argv[0]);
    _exit(127);
}

bool child_ended(Exit *exit) {
    int status;
    struct rusage usage;
    if (wait4(child, &status, WNOHANG, &usage) != child) return false;
    exit->code = WIFEXITED(status) ? WEXITSTATUS(status) : UNKNOWN;
    exit->signal = WIFEXITED(status) ? UNKNOWN : WTERMSIG(status);
    exit->peak_rss = usage.ru_maxrss * MAXRSS_UNIT;
    return true;
}

void kill_child(void) { kill(child, SIGKILL); }

#ifdef __APPLE__
Memory child_memory(void) {
    struct rusage_info_v2 usage;
    bool known = proc_pid_rusage(child, RUSAGE_INFO_V2, (rusage_info_t *)&usage) == 0;
    return (Memory){known ? (int64_t)usage.ri_resident_size : UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN};
}

const char *child_cores(void) { return ""; }
#else
/* Reads a file in /proc. A %d in `pattern` stands for the child's id. The text lasts until the next call. */
static char *read_proc(const char *pattern) {
    static char name[32], text[8192];
    snprintf(name, sizeof name, pattern, child);
    int64_t size = read_file(name, text, sizeof text - 1);
    text[size > 0 ? size : 0] = 0;
    return text;
}

static int64_t field(const char *text, const char *key, int64_t unit) {
    const char *line = strstr(text, key);
    return line ? parse_number(line + length(key)) * unit : UNKNOWN;
}

/* Kernels before 4.5 have no RssAnon or RssFile, and a process that is ending has none of these lines. */
Memory child_memory(void) {
    const char *status = read_proc("/proc/%d/status");
    return (Memory){field(status, "\nVmRSS:", 1024), field(status, "\nRssAnon:", 1024),
                    field(status, "\nRssFile:", 1024), field(status, "\nVmSwap:", 1024)};
}

const char *child_cores(void) {
    static const char KEY[] = "\nCpus_allowed_list:\t";
    char *line = strstr(read_proc("/proc/%d/status"), KEY), *end = line ? strstr(line + 1, "\n") : NULL;
    if (!end) return "";
    *end = 0;
    return line + length(KEY);
}
#endif

/* Reads how short of memory a phone is. On a computer it is unknown, since the kernel's own killer ends the child. */
Pressure memory_pressure(void) {
    Pressure pressure = {UNKNOWN, UNKNOWN, UNKNOWN};
#ifdef __ANDROID__
    const char *meminfo = read_proc("/proc/meminfo");
    pressure.total = field(meminfo, "MemTotal:", 1024);
    pressure.available = field(meminfo, "\nMemAvailable:", 1024);
    pressure.child_read = field(read_proc("/proc/%d/io"), "\nread_bytes:", 1);
#endif
    return pressure;
}

#ifdef RUNNER_IN_APP
void adopt(int pid) { child = pid; }

/* Reads the peak resident memory. It can't use read_proc, whose buffer belongs to the sampling thread. */
int64_t child_peak(void) {
    char status[8192];
    int64_t size = read_file("/proc/self/status", status, sizeof status - 1);
    status[size > 0 ? size : 0] = 0;
    return field(status, "\nVmHWM:", 1024);
}
#else
int main(int argc, char **argv) { return run(argc, argv); }

#ifdef __ANDROID__
/* The entry point, which the NDK's start file would supply. The runner has no constructors or destructors. */
__attribute__((used)) static void start(void *stack) {
    static const void *structors[8];
    __libc_init(stack, NULL, main, structors);
}
#ifdef __aarch64__
__asm__(".text\n.globl _start\n_start: mov x29, #0\n mov x30, #0\n mov x0, sp\n b start");
#else
__asm__(".text\n.globl _start\n_start: xor %ebp, %ebp\n mov %rsp, %rdi\n and $-16, %rsp\n call start");
#endif
#endif
#endif
