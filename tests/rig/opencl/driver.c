/* The phone's libOpenCL.so. What it doesn't define is found in Mesa's. It works in /rig/opencl:

   device   Read: the name, vendor and versions that the device claims, a line each.
   dry      If this exists, no kernel is compiled or run. Launches are still recorded.
   trace    Written: "launch KERNEL ARGUMENT:BYTES...", "hold BYTES" (negative when freed), "wait", and
            "ranks KERNEL" for one that is the first to rank a step's logits.
   N.cl     Written: the source of kernel N.
   forced   Read: int32 numbers, the vocabulary's size and then tokens. Each step is made to choose the next of them,
            unless the runtime has already ruled out most tokens.
   logits   Written with `forced`: what each step gave, as float32. */
#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FOLDER "/rig/opencl/"
#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

enum { MAX_ARGUMENTS = 48, MAX_OBJECTS = 1 << 18, HALF_FP_CONFIG = 0x1033 };

/* Mesa has no images of halves. */
static const char PRELUDE[] = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n"
                              "#define write_imageh(image, at, value) write_imagef(image, at, convert_float4(value))\n"
                              "#define read_imageh(...) convert_half4(read_imagef(__VA_ARGS__))\n";

static FILE *trace, *forced, *logits;
static char claims[4][64];
static int dry, vocabulary;

__attribute__((constructor)) static void start(void) {
    setenv("RUSTICL_ENABLE", "llvmpipe", 1);
    setenv("OCL_ICD_VENDORS", "libRusticlOpenCL.so.1", 1);
    setenv("MESA_SHADER_CACHE_DIR", "/kernels", 1);
    FILE *device = fopen(FOLDER "device", "r");
    for (int line = 0; line < 4; line++) fscanf(device, "%63[^\n]\n", claims[line]);
    fclose(device);
    dry = !access(FOLDER "dry", F_OK);
    setlinebuf(trace = fopen(FOLDER "trace", "w"));
    if ((forced = fopen(FOLDER "forced", "r"))) fread(&vocabulary, 4, 1, forced), logits = fopen(FOLDER "logits", "w");
}

/* What is known of a program, a kernel or a piece of memory. */
typedef struct {
    void *handle;
    int program, ranks;       /* of a program or a kernel */
    cl_mem *arguments;        /* of a kernel */
    size_t bytes, own_bytes;  /* of memory. A view of other memory has none of its own. */
    int references;
} Object;

static Object *known(void *handle) {
    static Object objects[MAX_OBJECTS];
    size_t at = (size_t)handle / 16 * 2654435761u % MAX_OBJECTS;
    while (objects[at].handle && objects[at].handle != handle) at = (at + 1) % MAX_OBJECTS;
    return objects + at;
}

static void *learn(Object object) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (object.handle) *known(object.handle) = object;
    pthread_mutex_unlock(&lock);
    return object.handle;
}

cl_int clGetDeviceIDs(cl_platform_id platform, cl_device_type type, cl_uint room, cl_device_id *to, cl_uint *count) {
    return REAL(clGetDeviceIDs)(platform, CL_DEVICE_TYPE_ALL, room, to, count);
}

cl_int clGetDeviceInfo(cl_device_id device, cl_device_info what, size_t room, void *to, size_t *size) {
    char extensions[8192], kept[8192] = "", *rest;
    const void *answer = kept;
    cl_bitfield bits;
    switch (what) {
    case CL_DEVICE_NAME: answer = claims[0]; break;
    case CL_DEVICE_VENDOR: answer = claims[1]; break;
    case CL_DEVICE_VERSION: answer = claims[2]; break;
    case CL_DEVICE_OPENCL_C_VERSION: answer = claims[3]; break;
    case CL_DEVICE_TYPE: bits = CL_DEVICE_TYPE_GPU, answer = &bits; break;
    case HALF_FP_CONFIG: bits = CL_FP_ROUND_TO_NEAREST | CL_FP_INF_NAN, answer = &bits; break;
    case CL_DEVICE_EXTENSIONS: /* leave out those with which the runtime would take the device for another kind */
        REAL(clGetDeviceInfo)(device, what, sizeof extensions, extensions, NULL);
        for (char *name = strtok_r(extensions, " ", &rest); name; name = strtok_r(NULL, " ", &rest)) {
            if (strstr(name, "command_buffer") || strstr(name, "subgroup") || strstr(name, "intel")) continue;
            if (!strstr(name, "gl_")) strcat(strcat(kept, name), " ");
        }
        break;
    default: return REAL(clGetDeviceInfo)(device, what, room, to, size);
    }
    size_t length = answer == &bits ? sizeof bits : strlen(answer) + 1;
    if (size) *size = length;
    if (to) memcpy(to, answer, length < room ? length : room);
    return CL_SUCCESS;
}

cl_program clCreateProgramWithSource(cl_context context, cl_uint count, const char **text, const size_t *lengths,
                                     cl_int *error) {
    static int programs;
    int number = __atomic_fetch_add(&programs, 1, __ATOMIC_RELAXED);
    char path[64];
    sprintf(path, FOLDER "%d.cl", number);
    FILE *copy = fopen(path, "w");
    fputs(*text, copy);
    fclose(copy);
    const char *parts[] = {PRELUDE, dry ? "__kernel void main_function() {}" : *text};
    cl_program program = REAL(clCreateProgramWithSource)(context, 2, parts, NULL, error);
    int ranks = strstr(*text, "dst_ind") && !strstr(*text, "src_ind"); /* the sampler's first pass over the logits */
    if (ranks) fprintf(trace, "ranks %d\n", number);
    return learn((Object){program, .program = number, .ranks = ranks});
}

cl_int clBuildProgram(cl_program program, cl_uint count, const cl_device_id *devices, const char *options,
                      void (*done)(cl_program, void *), void *data) {
    char given[512], kept[1024] = "-w -I" CLANG_HEADERS, *rest;
    snprintf(given, sizeof given, "%s", options ?: "");
    for (char *option = strtok_r(given, " ", &rest); option; option = strtok_r(NULL, " ", &rest)) {
        if (strstr(option, "qcom")) continue;
        strcat(strcat(kept, " "), strcmp(option, "-cl-std=CL2.0") ? option : "-cl-std=CL3.0");
    }
    return REAL(clBuildProgram)(program, count, devices, kept, done, data);
}

cl_kernel clCreateKernel(cl_program program, const char *name, cl_int *error) {
    Object kernel = *known(program);
    kernel.handle = REAL(clCreateKernel)(program, name, error);
    kernel.arguments = calloc(MAX_ARGUMENTS, sizeof(cl_mem));
    return learn(kernel);
}

static cl_mem memory(cl_mem handle, size_t bytes, int is_view) {
    if (handle && !is_view) fprintf(trace, "hold %zu\n", bytes);
    return learn((Object){handle, .bytes = bytes, .own_bytes = is_view ? 0 : bytes, .references = 1});
}

cl_mem clCreateBuffer(cl_context context, cl_mem_flags flags, size_t bytes, void *from, cl_int *error) {
    return memory(REAL(clCreateBuffer)(context, flags, bytes, from, error), bytes, 0);
}

cl_mem clCreateSubBuffer(cl_mem whole, cl_mem_flags flags, cl_buffer_create_type type, const void *part, cl_int *error) {
    return memory(REAL(clCreateSubBuffer)(whole, flags, type, part, error), ((cl_buffer_region *)part)->size, 1);
}

/* Its width, height and depth. Returns the bytes of a pixel, or 0 if it is a buffer. */
static size_t measure_image(cl_mem image, size_t sizes[3]) {
    size_t pixel = 0;
    if (clGetImageInfo(image, CL_IMAGE_ELEMENT_SIZE, sizeof pixel, &pixel, NULL)) return 0;
    for (int axis = 0; axis < 3; axis++) {
        clGetImageInfo(image, CL_IMAGE_WIDTH + axis, sizeof *sizes, sizes + axis, NULL);
        sizes[axis] = sizes[axis] ?: 1;
    }
    return pixel;
}

cl_mem clCreateImage(cl_context context, cl_mem_flags flags, const cl_image_format *format, const cl_image_desc *form,
                     void *from, cl_int *error) {
    cl_mem image = REAL(clCreateImage)(context, flags, format, form, from, error);
    size_t sizes[3], pixel = image ? measure_image(image, sizes) : 0;
    size_t layers = form->image_type == CL_MEM_OBJECT_IMAGE2D_ARRAY ? form->image_array_size : 1;
    return memory(image, pixel * sizes[0] * sizes[1] * sizes[2] * layers, !!form->buffer);
}

cl_int clRetainMemObject(cl_mem handle) {
    known(handle)->references++;
    return REAL(clRetainMemObject)(handle);
}

cl_int clReleaseMemObject(cl_mem handle) {
    Object *object = known(handle);
    if (!--object->references && object->own_bytes) fprintf(trace, "hold -%zu\n", object->own_bytes);
    return REAL(clReleaseMemObject)(handle);
}

cl_int clSetKernelArg(cl_kernel kernel, cl_uint index, size_t size, const void *value) {
    int is_memory = size == sizeof(cl_mem) && value && known(*(cl_mem *)value)->bytes;
    known(kernel)->arguments[index] = is_memory ? *(cl_mem *)value : NULL;
    return dry ? CL_SUCCESS : REAL(clSetKernelArg)(kernel, index, size, value);
}

cl_int clFinish(cl_command_queue queue) {
    fputs("wait\n", trace);
    return REAL(clFinish)(queue);
}

static void transfer(cl_command_queue queue, cl_mem handle, void *values, int is_write) {
    size_t origin[3] = {0}, sizes[3], bytes = known(handle)->bytes;
    if (measure_image(handle, sizes)) {
        if (is_write) clEnqueueWriteImage(queue, handle, CL_TRUE, origin, sizes, 0, 0, values, 0, NULL, NULL);
        else clEnqueueReadImage(queue, handle, CL_TRUE, origin, sizes, 0, 0, values, 0, NULL, NULL);
    } else if (is_write) clEnqueueWriteBuffer(queue, handle, CL_TRUE, 0, bytes, values, 0, NULL, NULL);
    else clEnqueueReadBuffer(queue, handle, CL_TRUE, 0, bytes, values, 0, NULL, NULL);
}

static void tap(cl_command_queue queue, cl_mem scores) {
    int token, masked = 0;
    size_t bytes = known(scores)->bytes, is_half = bytes < 4 * vocabulary;
    float *values = malloc(bytes);
    _Float16 *halves = (void *)values;
    transfer(queue, scores, values, 0);
    for (int at = 0; at < vocabulary; at++) masked += (is_half ? halves[at] : values[at]) < -1000;
    if (masked < vocabulary / 2 && fread(&token, 4, 1, forced)) {
        for (int at = 0; at < vocabulary; at++) fwrite(&(float){is_half ? halves[at] : values[at]}, 4, 1, logits);
        fflush(logits);
        is_half ? (halves[token] = 1000) : (values[token] = 1000);
        transfer(queue, scores, values, 1);
    }
    free(values);
}

cl_int clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel handle, cl_uint axes, const size_t *offset,
                              const size_t *items, const size_t *group, cl_uint count, const cl_event *after,
                              cl_event *event) {
    Object *kernel = known(handle);
    cl_mem last = NULL;
    char line[1024];
    int length = sprintf(line, "launch %d", kernel->program);
    for (int index = 0; index < MAX_ARGUMENTS; index++) {
        if (!kernel->arguments[index]) continue;
        length += sprintf(line + length, " %d:%zu", index, known(last = kernel->arguments[index])->bytes);
    }
    fprintf(trace, "%s\n", line);
    if (dry) return event ? REAL(clEnqueueNDRangeKernel)(queue, handle, 1, NULL, &(size_t){1}, NULL, count, after, event) : 0;
    if (forced && kernel->ranks) tap(queue, last);
    return REAL(clEnqueueNDRangeKernel)(queue, handle, axes, offset, items, group, count, after, event);
}
