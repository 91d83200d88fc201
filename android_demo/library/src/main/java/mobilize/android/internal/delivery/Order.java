package mobilize.android.internal.delivery;

import java.io.File;
import java.util.function.Consumer;
import mobilize.android.Backend;
import mobilize.android.Progress;

/** What the app wants loaded, and how. Source and LoadOptions describe each field. */
public final class Order {
    /** With neither a file nor a name, the model is in the app's packs. */
    public File file;
    public String name;
    /** A model with a name has one of these two. */
    public String catalog;
    public Entry download;

    /** Null and 0 leave these three to the catalog or the bundle. */
    public Backend backend;
    public int threads;
    public int context;
    public boolean retriesGpu;
    public boolean ignoresMemory;
    public boolean overMetered;
    public boolean savesStorage;
    public Consumer<Progress> listener;
}
