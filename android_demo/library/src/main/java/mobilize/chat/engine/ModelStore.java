package mobilize.chat.engine;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;

/**
 * Finds the bundle to run. The runtime maps a file by its path, so one that came with the app or from the file
 * picker is copied to the app's storage first. One copy is kept.
 */
public final class ModelStore {
    interface Progress {
        /** Throw to abandon the copy. */
        void onCopied(State.Phase phase, int percent) throws IOException;
    }

    private final File copy;
    private final File copyName;
    /** The SHA-256 of the copy, if that was assembled from the bundle that came with the app. */
    private final File copyHash;
    private final File assembling;
    private final WeightCache cache;
    private final File pushed;
    private final PackedBundle packed;
    private final long installedAt;

    /**
     * @param filesFolder one that Android neither empties nor backs up
     * @param pushed where `mobilize app --install` puts the app's own bundle, or null
     * @param packed the app's own bundle if it is installed with the app, or null
     * @param installedAt when the APK was last installed. Its own bundle replaces one picked before that.
     */
    public ModelStore(File filesFolder, File pushed, PackedBundle packed, long installedAt) {
        this.copy = new File(filesFolder, "model.litertlm");
        this.copyName = new File(filesFolder, "model.name");
        this.copyHash = new File(filesFolder, "model.sha256");
        this.assembling = new File(filesFolder, "assembling");
        this.cache = new WeightCache(new File(filesFolder, "weights"), installedAt);
        this.pushed = pushed;
        this.packed = packed;
        this.installedAt = installedAt;
    }

    long setupBytes() {
        return packed == null ? 0 : packed.roomBytes();
    }

    /** Finds the bundle to run, and first assembles the app's own if need be. Null if there is no bundle yet. */
    Model find(Progress progress) throws IOException {
        Disk.partial(copy).delete();
        boolean outdated = !copy.exists() || copy.lastModified() < installedAt;
        if (packed != null && (copyHash.exists() ? !holdsPacked() : outdated)) {
            assemble(progress);
        } else if (outdated && pushed != null && pushed.canRead()) {
            copy.delete();
            return new Model(pushed, pushed.getName());
        }
        try {
            return copy.exists() ? new Model(copy, Disk.text(copyName)) : null;
        } catch (ChatException e) {
            throw withoutDamagedCopy(e);
        }
    }

    /** Whether the copy is the app's own bundle. If so, an update that brings the same bundle keeps the copy. */
    private boolean holdsPacked() throws IOException {
        return packed != null && copy.exists() && Disk.text(copyHash).equals(packed.sha256);
    }

    /** Makes the copy from the app's own bundle. The old copy is deleted first, so an update needs no room for two. */
    private void assemble(Progress progress) throws IOException {
        Files.deleteIfExists(copy.toPath());
        cache.clear();
        Disk.replace(copyName, packed.name.getBytes(UTF_8));
        Disk.replace(copyHash, packed.sha256.getBytes(UTF_8));
        packed.assemble(assembling, copy, progress);
    }

    /** Deletes a copy that has been damaged since it was assembled, so that trying again assembles another. */
    private ChatException withoutDamagedCopy(ChatException failure) throws IOException {
        if (failure.damage && holdsPacked() && copy.delete()) {
            return new ChatException("Its file on this phone was damaged. Try again to set it up anew.", true);
        }
        return failure;
    }

    /** Copies a bundle in. The previous one is replaced only if the copy is complete and valid. */
    Model adopt(Source source, Progress progress) throws IOException {
        String name = source.name();
        long size = source.size();
        Disk.requireSpace(copy.getParentFile(), size, "A copy of the bundle");
        File partial = Disk.partial(copy);
        try {
            try (InputStream in = source.open(); FileOutputStream out = new FileOutputStream(partial)) {
                for (byte expected : BundleHeader.MAGIC.getBytes(UTF_8)) { // refuses a wrong file before copying it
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
                    int percent = size > 0 ? (int) Math.min(100, 100 * copied / size) : State.NO_PERCENT;
                    progress.onCopied(State.Phase.COPYING, percent);
                }
                out.getFD().sync();
            }
            new Model(partial, name).header.requireWhole();
            cache.clear();
            Disk.delete(assembling);
            Files.deleteIfExists(copyHash.toPath());
            Disk.replace(copyName, name.getBytes(UTF_8));
            Disk.finish(copy);
        } finally {
            partial.delete();
        }
        return new Model(copy, name);
    }

    /** Loads a model, which takes seconds. No other engine may be open. */
    Engine load(Model model, Backend backend, Bot bot) throws IOException {
        try {
            return cache.load(model, backend, bot);
        } catch (ChatException e) {
            throw withoutDamagedCopy(e);
        }
    }
}
