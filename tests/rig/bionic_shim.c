/* What Android's C library has and musl lacks or numbers differently, so that Android programs run on musl. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

/* On Arm, Android code reads its stack guard from the first slots after the thread pointer. */
__attribute__((used, tls_model("initial-exec"))) __thread char rig_guard_slots[256];

extern int __libc_start_main(int (*)(int, char **), int, char **);
void __libc_init(long *stack, void *unused, int (*main)(int, char **), void *structors) {
    __libc_start_main(main, (int)stack[0], (char **)(stack + 1));
}

/* musl can't read Android's packed relocations, so a library that was pushed loads as its expanded copy. */
void *dlopen(const char *path, int flags) {
    if (path && strstr(path, "liblitert-lm") && access(path, R_OK) == 0) path = RIG_LIBRARIES "/liblitert-lm.so";
    return NEXT(dlopen)(path, flags);
}

int *__errno(void) { return &errno; }
int __open_2(const char *path, int flags) { return open(path, flags); }
char *__gnu_strerror_r(int error, char *to, size_t size) { return strerror(error); }
int __register_atfork(void (*a)(void), void (*b)(void), void (*c)(void), void *d) { return pthread_atfork(a, b, c); }
void __pthread_cleanup_push(void **frame, void *routine, void *argument) { frame[1] = routine, frame[2] = argument; }
void __pthread_cleanup_pop(void **frame, int run) { if (run) ((void (*)(void *))frame[1])(frame[2]); }
long long strtoll_l(const char *text, char **end, int base, void *l) { return strtoll(text, end, base); }
unsigned long long strtoull_l(const char *text, char **end, int base, void *l) { return strtoull(text, end, base); }
void *__system_property_find(const char *name) { return NULL; }
int __system_property_get(const char *name, char *value) { return *value = 0; }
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

/* Outside an app, the library writes the same lines to stderr. */
int __android_log_write(int priority, const char *tag, const char *text) { return 0; }
int __android_log_vprint(int priority, const char *tag, const char *format, va_list rest) { return 0; }
int __android_log_print(int priority, const char *tag, const char *format, ...) { return 0; }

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
    if (from) new.sa_handler = from->handler, new.sa_flags = from->flags, new.sa_mask.__bits[0] = from->mask;
    int failed = NEXT(sigaction)(signal, from ? &new : NULL, &old);
    if (previous && !failed) {
        *(AndroidAction *)previous = (AndroidAction){old.sa_flags, old.sa_handler, old.sa_mask.__bits[0], NULL};
    }
    return failed;
}

__attribute__((constructor)) static void use_android_stack_size(void) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 1 << 20);
    pthread_setattr_default_np(&attributes);
}
