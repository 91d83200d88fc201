/* What Android's C library has and musl or glibc lacks or numbers differently, so that Android programs run on them. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

/* On Arm, Android code reads its stack guard from the first slots after the thread pointer. */
__attribute__((used, tls_model("initial-exec"))) __thread char rig_guard_slots[256];

extern int __libc_start_main(int (*)(int, char **), int, char **, void *, void *, void *, void *);
void __libc_init(long *stack, void *unused, int (*main)(int, char **), void *structors) {
    __libc_start_main(main, (int)stack[0], (char **)(stack + 1), NULL, NULL, NULL, stack);
}

/* musl can't read Android's packed relocations, so a library that was pushed loads as its expanded copy. */
void *dlopen(const char *path, int flags) {
    if (path && strstr(path, "liblitert-lm") && access(path, R_OK) == 0) path = RIG_LIBRARIES "/liblitert-lm.so";
    return NEXT(dlopen)(path, flags);
}

int *__errno(void) { return &errno; }
int __open_2(const char *path, int flags) { return open(path, flags); }
char *__gnu_strerror_r(int error, char *to, size_t size) { return strerror(error); }
void __pthread_cleanup_push(void **frame, void *routine, void *argument) { frame[1] = routine, frame[2] = argument; }
void __pthread_cleanup_pop(void **frame, int run) { if (run) ((void (*)(void *))frame[1])(frame[2]); }
#ifndef __GLIBC__
int __register_atfork(void (*a)(void), void (*b)(void), void (*c)(void), void *d) { return pthread_atfork(a, b, c); }
long long strtoll_l(const char *text, char **end, int base, void *l) { return strtoll(text, end, base); }
unsigned long long strtoull_l(const char *text, char **end, int base, void *l) { return strtoull(text, end, base); }
#endif
void *__system_property_find(const char *name) { return NULL; }
void android_set_abort_message(const char *message) {}

void *__memcpy_chk(void *to, const void *from, size_t n, size_t room) { return memcpy(to, from, n); }
void *__memmove_chk(void *to, const void *from, size_t n, size_t room) { return memmove(to, from, n); }
void *__memset_chk(void *to, int byte, size_t n, size_t room) { return memset(to, byte, n); }
char *__strchr_chk(const char *text, int byte, size_t room) { return strchr(text, byte); }
size_t __strlen_chk(const char *text, size_t room) { return strlen(text); }
char *__strncat_chk(char *to, const char *from, size_t n, size_t room) { return strncat(to, from, n); }
char *__strncpy_chk(char *to, const char *from, size_t n, size_t room) { return strncpy(to, from, n); }
char *__strncpy_chk2(char *to, const char *from, size_t n, size_t a, size_t b) { return strncpy(to, from, n); }
ssize_t __read_chk(int file, void *to, size_t n, size_t room) { return read(file, to, n); }
ssize_t __pread_chk(int file, void *to, size_t n, off_t at, size_t room) { return pread(file, to, n, at); }
ssize_t __write_chk(int file, const void *from, size_t n, size_t room) { return write(file, from, n); }
size_t __fread_chk(void *to, size_t size, size_t n, FILE *file, size_t room) { return fread(to, size, n, file); }
int __vsnprintf_chk(char *to, size_t n, int flags, size_t room, const char *format, va_list arguments) {
    return vsnprintf(to, n, format, arguments);
}

/* Older Android code names the standard streams as elements of this array. */
char __sF[3][152];
static FILE *stream(FILE *file) {
    void *at = file;
    return at == __sF[0] ? stdin : at == __sF[1] ? stdout : at == __sF[2] ? stderr : file;
}
int vfprintf(FILE *file, const char *format, va_list rest) { return NEXT(vfprintf)(stream(file), format, rest); }
int fflush(FILE *file) { return NEXT(fflush)(stream(file)); }
int fputc(int byte, FILE *file) { return NEXT(fputc)(byte, stream(file)); }
int fileno(FILE *file) { return NEXT(fileno)(stream(file)); }
size_t fwrite(const void *from, size_t size, size_t n, FILE *file) { return NEXT(fwrite)(from, size, n, stream(file)); }
int fprintf(FILE *file, const char *format, ...) {
    va_list rest;
    va_start(rest, format);
    int size = vfprintf(file, format, rest);
    va_end(rest);
    return size;
}

static int read_text(const char *path, char *text, size_t capacity) {
    int file = open(path, O_RDONLY), size = file < 0 ? 0 : read(file, text, capacity - 1);
    if (file >= 0) close(file);
    text[size > 0 ? size : 0] = 0;
    return size;
}

int __system_property_get(const char *name, char *value) {
    char props[4096], key[128];
    read_text("/rig/props", props, sizeof props);
    snprintf(key, sizeof key, "[%s]: [", name);
    const char *line = strstr(props, key);
    *value = 0;
    if (line) sscanf(line + strlen(key), "%91[^]]", value);
    return strlen(value);
}

/* The boot clock goes on in a suspend, and the monotonic one doesn't. */
int clock_gettime(clockid_t clock, struct timespec *now) {
    static int (*real)(clockid_t, struct timespec *);
    char seconds[32];
    int failed = (real = real ? real : NEXT(clock_gettime))(clock, now);
    if (clock == CLOCK_BOOTTIME && read_text("/rig/suspended", seconds, sizeof seconds)) now->tv_sec += atol(seconds);
    return failed;
}

/* With a file /rig/hold, the worker stops once between a prefill and its decode, so that a test can disturb the run. */
ssize_t write(int file, const void *data, size_t size) {
    ssize_t written = syscall(SYS_write, file, data, size);
    if (memmem(data, size, "\"kind\":\"decode\"", 15) && unlink("/rig/hold") == 0) raise(SIGSTOP);
    return written;
}

/* A phone's fast cores are its last ones, and the last core that this process has stands in for them. */
int sched_setaffinity(pid_t pid, size_t size, const cpu_set_t *wanted) {
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    for (int core = 0; !CPU_ISSET(0, wanted) && CPU_COUNT(&cores) > 1; core++) CPU_CLR(core, &cores);
    return NEXT(sched_setaffinity)(pid, sizeof cores, &cores);
}

/* A line for the stand-in for logcat: the time, the process, and the text in the format `threadtime`. */
static void log_line(const char *buffer, int pid, char priority, const char *tag, const char *text) {
    int file = open(buffer, O_WRONLY | O_APPEND | O_CREAT, 0666);
    dprintf(file, "%ld %d 01-01 12:00:00.000 %5d %5d %c %-8s: %.*s\n", (long)time(NULL), pid, pid, pid, priority, tag,
            (int)strcspn(text, "\n"), text);
    close(file);
}
int __android_log_write(int priority, const char *tag, const char *text) {
    log_line("/rig/log.main", getpid(), "??VDIWEF"[priority & 7], tag, text);
    return 1;
}
int __android_log_vprint(int priority, const char *tag, const char *format, va_list rest) {
    char text[1024];
    vsnprintf(text, sizeof text, format, rest);
    return __android_log_write(priority, tag, text);
}
int __android_log_print(int priority, const char *tag, const char *format, ...) {
    va_list rest;
    va_start(rest, format);
    __android_log_vprint(priority, tag, format, rest);
    va_end(rest);
    return 1;
}

/* As in debuggerd, the process logs one line and another process writes the report, before the first one dies. */
static void report_crash(int number) {
    char text[128];
    int pid = getpid(), reporter = pid + 10000;
    snprintf(text, sizeof text, "Fatal signal %d, code 0 (SI_USER) in tid %d (runner), pid %d (runner)", number, pid, pid);
    log_line("/rig/log.crash", pid, 'F', "libc", text);
    log_line("/rig/log.crash", reporter, 'F', "DEBUG", "*** *** *** *** *** *** *** *** *** *** *** *** *** *** *** ***");
    snprintf(text, sizeof text, "pid: %d, tid: %d, name: runner  >>> mobilize-runner <<<", pid, pid);
    log_line("/rig/log.crash", reporter, 'F', "DEBUG", text);
    log_line("/rig/log.crash", reporter, 'F', "DEBUG", "backtrace:");
    log_line("/rig/log.crash", reporter, 'F', "DEBUG", "      #00 pc 0000000000001234  /system/lib64/shim.so (report_crash+4)");
    signal(number, SIG_DFL);
    raise(number);
}

long sysconf(int name) {
    switch (name) {
    case 0x06: return NEXT(sysconf)(_SC_CLK_TCK);
    case 0x27: case 0x28: return NEXT(sysconf)(_SC_PAGESIZE);
    case 0x60: return NEXT(sysconf)(_SC_NPROCESSORS_CONF);
    case 0x61: return NEXT(sysconf)(_SC_NPROCESSORS_ONLN);
    case 0x62: return NEXT(sysconf)(_SC_PHYS_PAGES);
    default: return -1;
    }
}

typedef struct {
    int flags;
    void (*handler)(int);
    unsigned long mask;
    void *restorer;
} AndroidAction;
int sigaction(int signal, const struct sigaction *wanted, struct sigaction *previous) {
    const AndroidAction *from = (const void *)wanted;
    struct sigaction new = {0}, old;
    if (from) new.sa_handler = from->handler, new.sa_flags = from->flags, *(unsigned long *)&new.sa_mask = from->mask;
    int failed = NEXT(sigaction)(signal, from ? &new : NULL, &old);
    if (previous && !failed) {
        *(AndroidAction *)previous = (AndroidAction){old.sa_flags, old.sa_handler, *(unsigned long *)&old.sa_mask, NULL};
    }
    return failed;
}

__attribute__((constructor)) static void use_android_stack_size(void) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 1 << 20);
    pthread_setattr_default_np(&attributes);
}

__attribute__((constructor)) static void report_crashes(void) {
    signal(SIGSEGV, report_crash);
    signal(SIGABRT, report_crash);
}
