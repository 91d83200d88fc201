package mobilize.chat.engine;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;

/**
 * Finds the bundle to run. The runtime maps a file by its path, so one from the APK or the file picker is copied to
 * the app's storage first. One copy is kept.
 */
public final class ModelStore {
    interface Progress {
        /** Throw to abandon the copy. */
        void onCopied(int percent) throws IOException;
    }

    private final File copy;
    private final File copyName;
    private final WeightCache cache;
    private final File oldCaches;
    private final File pushed;
    private final Source embedded;
    private final long installedAt;

    /**
     * @param filesFolder one that Android neither empties nor backs up
     * @param cacheFolder where earlier versions of the app kept the weight cache
     * @param pushed where `mobilize app --install` puts the app's own bundle, or null
     * @param embedded the app's own bundle if it is inside the APK, or null
     * @param installedAt when the APK was last installed. Its own bundle replaces a copy made before that.
     */
    public ModelStore(File filesFolder, File cacheFolder, File pushed, Source embedded, long installedAt) {
        this.copy = new File(filesFolder, "model.litertlm");
        this.copyName = new File(filesFolder, "model.name");
        this.cache = new WeightCache(new File(filesFolder, "weights"), installedAt);
        this.oldCaches = new File(cacheFolder, "weights");
        this.pushed = pushed;
        this.embedded = embedded;
        this.installedAt = installedAt;
    }

    /** Returns null if there is no bundle yet. */
    Model find(Progress progress) throws IOException {
        Disk.partial(copy).delete();
        Disk.delete(oldCaches);
        if (!copy.exists() || copy.lastModified() < installedAt) {
            if (embedded != null) {
                return adopt(embedded, progress);
            }
            if (pushed != null && pushed.canRead()) {
                copy.delete();
                return new Model(pushed, pushed.getName());
            }
        }
        if (!copy.exists()) {
            return null;
        }
        return new Model(copy, copyName.exists() ? new String(Files.readAllBytes(copyName.toPath()), UTF_8) : "");
    }

    /** Copies a bundle in. The previous one is replaced only if the copy is complete and valid. */
    Model adopt(Source source, Progress progress) throws IOException {
        String name = source.name();
        long size = source.size();
        Disk.requireSpace(copy.getParentFile(), size, "A copy of the bundle");
        File partial = Disk.partial(copy);
        try {
            try (InputStream in = source.open(); FileOutputStream out = new FileOutputStream(partial)) {
                for (byte expected : BundleHeader.MAGIC.getBytes(UTF_8)) { // before gigabytes of some video
                    if (in.read() != expected) {
                        throw BundleHeader.notABundle();
                    }
                    out.write(expected);
                }
                byte[] buffer = new byte[1 << 20];
                long copied = BundleHeader.MAGIC.length();
                for (int count = in.read(buffer); count >= 0; count = in.read(buffer)) {
                    out.write(buffer, 0, count);
                    copied += count;
                    progress.onCopied(size > 0 ? (int) Math.min(100, 100 * copied / size) : State.NO_PERCENT);
                }
                out.getFD().sync();
            }
            new Model(partial, name).header.requireWhole();
            cache.clear();
            Disk.replace(copyName, name.getBytes(UTF_8));
            Disk.finish(copy);
        } finally {
            partial.delete();
        }
        return new Model(copy, name);
    }

    /** Takes seconds. No other engine may be open. */
    Engine load(Model model, Backend backend) throws IOException {
        return cache.load(model, backend);
    }
}
