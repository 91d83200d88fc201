package mobilize.android.internal.delivery;

import java.io.File;
import java.io.IOException;
import java.util.Map;
import java.util.concurrent.atomic.AtomicLong;
import mobilize.android.Backend;
import mobilize.android.MobilizeException;
import mobilize.android.MobilizeException.Kind;
import mobilize.android.Progress.Stage;
import mobilize.android.internal.base.Disk;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Text;
import mobilize.android.internal.base.Threads;
import mobilize.android.internal.bundle.Bundle;
import mobilize.android.internal.bundle.Vocabulary;
import mobilize.android.internal.chat.Loaded;
import mobilize.android.internal.runtime.Engine;

/** Loads an install: on the GPU if that works, and not at all if the model is likely to end the process. */
public final class Launcher {
    /** The memory of the models that are open in this process. */
    public static final AtomicLong OPEN_BYTES = new AtomicLong();
    /** One load that never ended may be the user's doing, who swiped the app away. */
    private static final int MAX_INTERRUPTIONS = 2;

    public Loaded model;
    /** Why the model isn't on the GPU that it was meant for, or null. */
    public String gpuFailure;

    private final long ramBytes;
    private final Phone phone;
    private final Order order;
    private final Install install;
    private final Bundle bundle;
    private final Backend preferred;
    private final int threads;
    private final int context;
    private final Task task;

    /** {@code entry} is null unless the bundle was downloaded. */
    Launcher(Phone phone, Order order, Install install, Entry entry, Task task) throws IOException {
        this.phone = phone;
        this.order = order;
        this.install = install;
        this.task = task;
        bundle = Bundle.read(install.bundle);
        Backend asked = order.backend == null && entry != null ? entry.backend : order.backend;
        preferred = bundle.backends.contains(asked) ? asked : bundle.backends.get(0);
        threads = order.threads == 0 && entry != null ? entry.threads : order.threads;
        int cap = order.context == 0 && entry != null ? entry.context : order.context;
        context = cap == 0 ? bundle.context : Math.min(cap, bundle.context);
        ramBytes = entry != null && entry.ramBytes > 0 ? entry.ramBytes : bundle.peakBytes();
    }

    static void requireMemory(Phone phone, Order order, long bytes) {
        long left = phone.appRamBytes() - OPEN_BYTES.get();
        if (bytes > left && !order.ignoresMemory) {
            throw lowMemory(bytes, Math.max(left, 0));
        }
    }

    static MobilizeException lowMemory(long needed, long left) {
        return new MobilizeException(Kind.LOW_MEMORY, "The model needs about " + Text.gigabytes(needed)
                + " of memory, and on this phone the app can count on about " + Text.gigabytes(left) + ".");
    }

    /** The memory counts as taken from here on, so that two loads at once can't both count on it. */
    Launcher launch() throws IOException {
        synchronized (OPEN_BYTES) {
            requireMemory(phone, order, ramBytes);
            OPEN_BYTES.addAndGet(ramBytes);
        }
        try {
            loadOnTheBest();
        } finally {
            OPEN_BYTES.addAndGet(model == null ? -ramBytes : 0);
        }
        return this;
    }

    /** Returns at once. The model is freed before the runtime does anything that is asked for later. */
    public void close() {
        OPEN_BYTES.addAndGet(-ramBytes);
        Threads.RUNTIME.execute(model::close);
    }

    private void loadOnTheBest() throws IOException {
        if (preferred == Backend.CPU || !bundle.backends.contains(Backend.CPU)) {
            model = loadOn(preferred);
            return;
        }
        File record = new File(install.folder, "gpu-failed.json");
        Map<String, Object> failed = Disk.read(record);
        if (phone.stamp().equals(failed.get("stamp")) && !order.retriesGpu) {
            gpuFailure = Json.text(failed.get("message"));
        } else {
            try {
                record.delete();
                model = loadOn(Backend.GPU);
                return;
            } catch (MobilizeException e) {
                if (e.kind != Kind.RUNTIME && e.kind != Kind.INTERRUPTED) {
                    throw e;
                }
                gpuFailure = e.getMessage();
                Disk.write(record, Json.object("stamp", phone.stamp(), "message", gpuFailure));
            }
        }
        model = loadOn(Backend.CPU);
    }

    private Loaded loadOn(Backend backend) throws IOException {
        // A GPU's cache holds its driver's programs, and a copy of them for each cap.
        String variant = backend == Backend.GPU ? phone.stamp() + " " + context : "";
        // Only packs give the whole file back for free, and a GPU needs it again after each update of the app.
        boolean thins = order.name == null || (order.savesStorage && !bundle.backends.contains(Backend.GPU));
        return new WeightCache(install, bundle, backend, variant, task, folder -> start(backend, folder)).load(thins);
    }

    /** A file exists during the load, and counts the loads in a row that the process didn't live through. */
    private Loaded start(Backend backend, File cache) throws IOException {
        task.report(Stage.LOADING, 0, 0);
        Vocabulary vocabulary = new Vocabulary(bundle);
        File mark = new File(install.folder, backend + ".loading");
        long interruptions = Json.integer(Disk.read(mark).get("count"), 0);
        try {
            if (interruptions >= MAX_INTERRUPTIONS) {
                throw new MobilizeException(Kind.INTERRUPTED, "The app ended the last " + interruptions + " times that "
                        + "it loaded this model on the " + backend + ". It may have run out of memory.");
            }
            Disk.write(mark, Json.object("count", interruptions + 1));
            return Threads.onRuntime(
                    () -> new Loaded(new Engine(bundle, backend, cache, context, threads), vocabulary));
        } finally {
            mark.delete();
        }
    }
}
