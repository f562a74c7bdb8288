#include "runtime/backend/cuda_plugin.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

#include "base/folder.h"

#define PCI_DEVICES "/sys/bus/pci/devices"

/* The plug-in beside the program, as in a build folder, else a bare name for the dynamic linker to search for. */
static void locate_plugin(char path[PATH_MAX]) {
    char program[PATH_MAX] = "";
    char *slash = readlink("/proc/self/exe", program, sizeof program - 1) > 0 ? strrchr(program, '/') : NULL;
    if (slash) *slash = '\0';
    if (!slash || path_join(path, program, CUDA_PLUGIN_FILE, NULL) != GESSO_OK || !path_exists(path))
        snprintf(path, PATH_MAX, "%s", CUDA_PLUGIN_FILE);
}

static bool has_driver(void) { return dlopen("libcuda.so.1", RTLD_LAZY) != NULL; }

/* A PCI device's modalias spells its vendor and its class: here NVIDIA, and a display controller. */
static bool is_nvidia_gpu(const char *device) {
    char path[PATH_MAX];
    buffer alias = {0};
    snprintf(path, sizeof path, PCI_DEVICES "/%s/modalias", device);
    const bool found =
        file_read(path, &alias, NULL) == GESSO_OK && fnmatch("pci:v000010DE*bc03*", buffer_text(&alias), 0) == 0;
    buffer_free(&alias);
    return found;
}

/* Not by glob, which in glibc frees a name twice if memory runs out. */
static bool has_gpu_on_the_bus(void) {
    name_list devices = {0};
    bool found = false;
    folder_list(PCI_DEVICES, &devices, NULL);
    for (size_t i = 0; i < devices.count && !found; i++) found = is_nvidia_gpu(devices.names[i]);
    name_list_free(&devices);
    return found;
}

bool cuda_is_expected(void) { return has_driver() || has_gpu_on_the_bus(); }

gesso_status cuda_backend_open(const backend_options *options, backend **out, gesso_error *err) {
    *out = NULL;
    /* Looking for the driver first spares machines without one the time that cuBLASLt takes to load.
     * Neither library is ever closed: CUDA leaves threads and exit handlers behind. */
    if (!has_driver()) return error_set(err, GESSO_NOT_FOUND, "no NVIDIA driver is installed");
    char path[PATH_MAX];
    locate_plugin(path);
    void *library = dlopen(path, RTLD_NOW);
    if (!library)
        return error_set(err, GESSO_NOT_FOUND, "cannot load the CUDA plug-in (%s); build gesso with nvcc on the PATH",
                         dlerror());
    const cuda_plugin *plugin = dlsym(library, CUDA_PLUGIN_SYMBOL);
    if (!plugin || strcmp(plugin->version, GESSO_VERSION) != 0)
        return error_set(err, GESSO_UNSUPPORTED, "%s does not belong to gesso " GESSO_VERSION, path);
    return plugin->open(options, out, err);
}
