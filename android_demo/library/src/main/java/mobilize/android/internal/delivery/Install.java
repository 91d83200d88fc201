package mobilize.android.internal.delivery;

import java.io.File;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.nio.file.Files;
import java.security.MessageDigest;
import java.util.Map;
import mobilize.android.MobilizeException;
import mobilize.android.Progress.Stage;
import mobilize.android.internal.base.Disk;
import mobilize.android.internal.bundle.Bundle;
import mobilize.android.internal.bundle.Weights;

/**
 * The folder of one bundle: its file, or a link to the app's own, beside its weight cache.
 *
 * <p>Once the cache exists, the runtime doesn't read the bundle's matrices, so the file may be replaced by a thin one
 * that has holes in their place. A cache that is built from a thin file gives garbage. So nothing records whether the
 * file is whole: each build hashes it first.
 */
final class Install {
    /** The runtime names a cache after its bundle's date, so a thin file must have that of the whole one. */
    private static final long DATE_MILLIS = 1_000_000_000_000L;

    interface Filler {
        /** Appends what a file lacks, and returns whether all of it was written in one go. */
        boolean complete(File partial) throws IOException;
    }

    final File folder;
    final File bundle;
    /** Null for a link, which can be checked only against the hash in the bundle's own header. */
    private final String sha256;
    /** The whole file, while a thin one is on trial. */
    private final File aside;
    /** It exists once a thin file has been tried, whatever came of that. */
    private final File thinned;
    /** Null until the file has been hashed. */
    private Boolean whole;

    Install(File folder, String sha256) {
        this.folder = folder;
        this.sha256 = sha256;
        bundle = new File(folder, "model.litertlm");
        aside = new File(folder, "whole");
        thinned = new File(folder, "thinned");
    }

    /** Whether the bundle is there. If the process was killed while a thin file was on trial, the whole one returns. */
    boolean hasBundle() throws IOException {
        if (aside.exists()) {
            Disk.move(aside, bundle);
            if (!new File(folder, "interrupted").createNewFile()) { // A second time, the thin file may be to blame.
                thinned.createNewFile();
            }
        }
        return bundle.exists();
    }

    /** Writes the bundle, which gets its name only once it has the right hash. Returns false if it doesn't. */
    boolean fill(long size, long cacheBytes, Task task, Filler filler) throws IOException {
        File partial = Disk.partial(bundle);
        Files.createDirectories(folder.toPath());
        Disk.requireSpace(folder, size + cacheBytes - partial.length(), "Setting up the model");
        // A file that came in pieces gets a second try: after a loss of power, the part that was kept can end in zeros.
        File secondTry = new File(folder, "second-try"); // which may take Android many runs of its job
        boolean isRight;
        boolean inOneGo;
        do {
            inOneGo = filler.complete(partial);
            isRight = hasHash(partial, task);
            if (isRight) {
                partial.setLastModified(DATE_MILLIS);
                Disk.move(partial, bundle);
                whole = true;
            }
            Files.deleteIfExists(partial.toPath());
        } while (!isRight && !inOneGo && secondTry.createNewFile());
        secondTry.delete();
        return isRight;
    }

    boolean isWhole(Task task) throws IOException {
        whole = whole == null ? hasHash(bundle, task) : whole;
        return whole;
    }

    void requireWhole(Bundle read, Task task) throws IOException {
        if (sha256 == null && whole == null) {
            long[] done = {0};
            read.header.requireWhole((buffer, count) -> task.report(Stage.CHECKING, done[0] += count, bundle.length()));
            whole = true;
        } else if (!isWhole(task)) {
            throw new MobilizeException(MobilizeException.Kind.DAMAGED, "The model's file on this phone is damaged.");
        }
    }

    private boolean hasHash(File file, Task task) throws IOException {
        MessageDigest digest = Disk.sha256();
        long size = file.length();
        long[] done = {0};
        Disk.readBlocks(file, 0, size, (buffer, count) -> {
            digest.update(buffer, 0, count);
            task.report(Stage.CHECKING, done[0] += count, size);
        });
        return Disk.hex(digest.digest()).equals(sha256);
    }

    /** Deletes the bundle and its caches, to fetch it again. What is known of the phone's GPU stays. */
    void discard() throws IOException {
        WeightCache.deleteAll(this);
        Files.deleteIfExists(thinned.toPath());
        Files.deleteIfExists(bundle.toPath());
        whole = null;
    }

    /** Only mobilize's own graphs are known to leave their matrices unread. */
    boolean mayBeThinned(Bundle read) {
        return sha256 != null && read.isDirect() && !thinned.exists();
    }

    /** Puts a thin file in the bundle's place, on trial. Returns false if the phone has no room for that. */
    boolean beginThin(Bundle read) throws IOException {
        File thin = new File(folder, "thin");
        thin.delete();
        try (RandomAccessFile out = new RandomAccessFile(thin, "rw")) {
            Disk.Blocks copy = (buffer, count) -> out.write(buffer, 0, count);
            for (Map.Entry<Long, Long> hole : new Weights(read).cached.entrySet()) {
                Disk.readBlocks(bundle, Math.min(out.getFilePointer(), hole.getKey()), hole.getKey(), copy);
                out.seek(hole.getValue());
            }
            Disk.readBlocks(bundle, out.getFilePointer(), bundle.length(), copy);
            out.setLength(bundle.length());
            out.getFD().sync();
        } catch (IOException e) {
            thin.delete();
            return false;
        }
        thin.setLastModified(bundle.lastModified());
        Disk.move(bundle, aside);
        Disk.move(thin, bundle);
        whole = null;
        return true;
    }

    void endThin(boolean works) throws IOException {
        if (works) {
            Files.delete(aside.toPath());
            // Its storage is free only once Weights' mapping of it is collected. Android may ignore System.gc().
            Runtime.getRuntime().gc();
        } else {
            undoThin();
        }
        thinned.createNewFile();
    }

    void undoThin() throws IOException {
        Disk.move(aside, bundle);
    }
}
