package mobilize.android;

import java.io.File;
import java.io.IOException;
import java.util.Collections;
import java.util.List;
import mobilize.android.internal.base.Disk;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.bundle.Bundle;

/** What a bundle says of itself. */
public final class ModelInfo {
    /** The name of the checkpoint. Empty for another tool's bundle. */
    public final String name;
    /** The most tokens that a chat can hold. */
    public final int context;
    /** The backends that it runs on, the preferred one first. */
    public final List<Backend> backends;
    /** Whether it has a switch for thinking. */
    public final boolean thinks;
    public final boolean callsTools;
    /** The memory that mobilize predicted. Without a prediction, the file's size, which is the least it can take. */
    public final long peakBytes;

    ModelInfo(Bundle bundle, int context) {
        name = Json.text(Json.at(bundle.manifest, "source", "model")).replaceFirst(".*/", "");
        this.context = context;
        backends = Collections.unmodifiableList(bundle.backends);
        thinks = bundle.thinks;
        callsTools = bundle.calls != null;
        peakBytes = bundle.peakBytes();
    }

    /**
     * Reads a whole bundle without loading it, and throws MobilizeException if it is damaged or can't be run. It takes
     * seconds, so call it off the main thread.
     */
    public static ModelInfo check(File bundle) {
        try {
            Bundle read = Bundle.read(bundle);
            read.header.requireWhole((buffer, count) -> {});
            return new ModelInfo(read, read.context);
        } catch (IOException e) {
            throw Disk.failure(e);
        }
    }
}
