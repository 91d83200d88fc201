/* Confines adbd to one TCP port. A network namespace may not confine vsock, so that family is refused. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int socket(int family, int type, int protocol) {
    if (family != AF_VSOCK) return (int)syscall(SYS_socket, family, type, protocol);
    errno = EAFNOSUPPORT;
    return -1;
}

/* libstdc++'s std::string, and android::base::SetProperty. */
typedef struct {
    const char *text;
    size_t size, capacity, unused;
} String;
extern _Bool SetProperty(const String *, const String *) __asm__(
    "_ZN7android4base11SetPropertyERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES8_");

static void set(const char *key, const char *value) {
    if (!value) abort();
    String k = {key, strlen(key), strlen(key), 0}, v = {value, strlen(value), strlen(value), 0};
    if (!SetProperty(&k, &v)) abort();
}

__attribute__((constructor)) static void configure(void) {
    set("service.adb.listen_addrs", getenv("RIG_LISTEN"));
    set("ro.product.model", getenv("RIG_MODEL"));
    unsetenv("LD_PRELOAD"); /* the shells that adbd starts don't link libbase */
}
