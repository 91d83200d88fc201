package mobilize.chat.engine;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.util.UUID;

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
    private final File caches;
    private final File pushed;
    private final Source embedded;
    private final long installedAt;

    /**
     * @param pushed where `mobilize app --install` puts the app's own bundle, or null
     * @param embedded the app's own bundle if it is inside the APK, or null
     * @param installedAt when the APK was last installed. Its own bundle replaces a copy made before that.
     */
    public ModelStore(File filesFolder, File cacheFolder, File pushed, Source embedded, long installedAt) {
        this.copy = new File(filesFolder, "model.litertlm");
        this.copyName = new File(filesFolder, "model.name");
        this.caches = new File(cacheFolder, "weights");
        this.pushed = pushed;
        this.embedded = embedded;
        this.installedAt = installedAt;
    }

    /** Returns null if there is no bundle yet. */
    Model find(Progress progress) throws IOException {
        Disk.partial(copy).delete();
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
            new Model(partial, name);
            Disk.replace(copyName, name.getBytes(UTF_8));
            Disk.finish(copy);
        } finally {
            partial.delete();
        }
        return new Model(copy, name);
    }

    /** The folder for this file's weight cache. Deletes other files' caches, since a stale one gives wrong answers. */
    File cacheFolder(Model model) throws IOException {
        File file = model.file;
        String identity = file + " " + file.length() + " " + file.lastModified();
        File folder = new File(caches, UUID.nameUUIDFromBytes(identity.getBytes(UTF_8)).toString());
        if (!folder.exists()) {
            Disk.delete(caches);
            Files.createDirectories(caches.toPath());
            Disk.requireSpace(caches, file.length(), "The model's weight cache");
            Files.createDirectories(folder.toPath());
        }
        return folder;
    }
}
