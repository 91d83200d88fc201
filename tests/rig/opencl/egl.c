/* The OpenCL delegate insists on an EGL context, which it doesn't use. */
static __thread long current;

long eglBindAPI(void) { return 1; }
long eglGetError(void) { return 0x3000; /* EGL_SUCCESS */ }
long eglGetDisplay(void) { return 1; }
long eglGetCurrentDisplay(void) { return current != 0; }
long eglGetCurrentContext(void) { return current; }
long eglCreateContext(void) { return 1; }
long eglCreatePbufferSurface(void) { return 1; }
long eglDestroyContext(void) { return 1; }
long eglDestroySurface(void) { return 1; }
long eglInitialize(void) { return 1; }
long eglMakeCurrent(long display, long draw, long read, long context) { return current = context, 1; }
long eglChooseConfig(long display, void *wanted, long *configs, int room, int *count) {
    if (configs) *configs = 1;
    return *count = 1;
}
const char *eglQueryString(void) { return "EGL_KHR_create_context EGL_KHR_no_config_context EGL_KHR_surfaceless_context"; }
const char *glGetString(int what) { return what == 0x1F02 /* GL_VERSION */ ? "OpenGL ES 3.2" : "none"; }
const char *glGetStringi(void) { return ""; }
void glGetIntegerv(int what, int *value) { *value = 0; }
void glGetIntegeri_v(int what, int index, int *value) { *value = 0; }
