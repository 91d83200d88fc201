package mobilize.android.internal.delivery;

import java.io.File;
import java.io.IOException;
import java.nio.file.Files;
import java.util.Arrays;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.CancellationException;
import java.util.zip.CRC32;
import mobilize.android.Backend;
import mobilize.android.Progress.Stage;
import mobilize.android.internal.base.Disk;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.base.Threads;
import mobilize.android.internal.bundle.Bundle;
import mobilize.android.internal.bundle.Weights;
import mobilize.android.internal.chat.Loaded;
import mobilize.android.internal.runtime.Refused;

/**
 * The files into which the runtime repacks a bundle's weights at its first load, and from which it then computes.
 *
 * <p>The runtime doesn't check them, and a damaged or stale cache gives wrong answers with no error. As a workaround, a
 * cache gets a seal after its build: its checksums, and the model's trial reply. A later load counts only if the files
 * match the seal, the runtime leaves them as they are, and the model gives the same reply.
 */
final class WeightCache {
    /** With less than this free after a build, a write may have failed. */
    private static final long FULL_DISK_BYTES = 64 << 10;

    interface Starter {
        /** Loads the model, with its cache in this folder. */
        Loaded start(File folder) throws IOException;
    }

    private final Install install;
    private final Bundle bundle;
    private final Backend backend;
    private final String identity;
    private final Task task;
    private final Starter starter;
    private final File files;
    private final File seal;

    /** {@code variant} names whatever else the cache depends on. */
    WeightCache(Install install, Bundle bundle, Backend backend, String variant, Task task, Starter starter) {
        this.install = install;
        this.bundle = bundle;
        this.backend = backend;
        this.task = task;
        this.starter = starter;
        identity = Shared.RUNTIME_VERSION + " " + variant;
        files = new File(install.folder, backend.name());
        seal = new File(files + ".seal");
    }

    static void deleteAll(Install install) {
        for (Backend backend : Backend.values()) {
            delete(install, backend);
        }
    }

    private static void delete(Install install, Backend backend) {
        Disk.delete(new File(install.folder, backend + ".seal"));
        Disk.delete(new File(install.folder, backend.name()));
    }

    /** Loads the model from its cache, which is built if need be. With {@code thins}, the bundle is then made thin. */
    Loaded load(boolean thins) throws IOException {
        Loaded model = fromSealed();
        model = model == null ? built() : model;
        if (!thins || !install.mayBeThinned(bundle) || !holdsTheWeights()) {
            return model;
        }
        close(model); // or the whole file would stay mapped, and keep its storage
        task.check();
        if (install.beginThin(bundle)) {
            try {
                model = fromSealed();
            } catch (Refused e) {
                model = null;
            } catch (CancellationException e) {
                install.undoThin();
                throw e;
            }
            try {
                install.endThin(model != null);
            } catch (IOException e) {
                close(model);
                throw e;
            }
            if (model != null) {
                return model;
            }
        }
        return load(false);
    }

    /** An Adreno's cache has only programs, since it reads the bundle's matrices at each load. */
    private boolean holdsTheWeights() {
        long bytes = Arrays.stream(Disk.children(files)).mapToLong(File::length).sum();
        return backend == Backend.CPU || bytes > install.bundle.length() / 2;
    }

    /** Null if there is no cache, or if it is in doubt. */
    private Loaded fromSealed() throws IOException {
        task.report(Stage.LOADING, 0, 0);
        Map<String, Object> sealed = Disk.read(seal);
        if (!identity.equals(sealed.get("identity")) || !checksums().equals(sealed.get("files"))) {
            return null;
        }
        Map<String, String> before = stamps();
        Loaded model = starter.start(files);
        if (before.equals(stamps()) && model.trial.equals(sealed.get("trial"))) {
            return model;
        }
        close(model);
        delete(install, backend);
        return null;
    }

    private Loaded built() throws IOException {
        Backend other = backend == Backend.CPU ? Backend.GPU : Backend.CPU;
        delete(install, backend);
        install.requireWhole(bundle, task);
        long needed = new Weights(bundle).cacheBytes(backend);
        if (install.folder.getUsableSpace() < needed) {
            delete(install, other);
        }
        Disk.requireSpace(install.folder, needed, "The model's weight cache");
        Files.createDirectories(files.toPath());
        Loaded model = null;
        try {
            model = starter.start(files);
            Disk.requireSpace(files, FULL_DISK_BYTES, "The rest of the model's weight cache");
            Disk.write(seal, Json.object("identity", identity, "files", checksums(), "trial", model.trial));
            delete(install, other); // Only now, so that a GPU that fails costs the CPU nothing.
            return model;
        } catch (IOException | RuntimeException e) {
            close(model);
            Disk.delete(files);
            throw e;
        }
    }

    private static void close(Loaded model) {
        if (model != null) {
            Threads.onRuntime(() -> {
                model.close();
                return null;
            });
        }
    }

    private Map<String, String> stamps() throws IOException {
        Map<String, String> stamps = new TreeMap<>();
        for (File file : Disk.children(files)) {
            stamps.put(file.getName(), file.length() + " " + Files.getLastModifiedTime(file.toPath()));
        }
        return stamps;
    }

    private Map<String, Object> checksums() throws IOException {
        Map<String, Object> sums = new TreeMap<>();
        for (File file : Disk.children(files)) {
            CRC32 crc = new CRC32();
            Disk.readBlocks(file, 0, file.length(), (buffer, count) -> crc.update(buffer, 0, count));
            sums.put(file.getName(), file.length() + " " + crc.getValue());
        }
        return sums;
    }
}
