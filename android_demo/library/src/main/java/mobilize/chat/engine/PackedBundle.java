package mobilize.chat.engine;

import java.io.File;
import java.io.FileInputStream;
import java.io.FileNotFoundException;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.math.BigInteger;
import java.nio.file.Files;
import java.nio.file.StandardCopyOption;
import java.security.MessageDigest;
import java.util.List;

/**
 * The bundle that is installed with the app: one asset of the APK, or one in each of Google Play's packs. The runtime
 * needs a file, so the first start joins the parts into one.
 */
public final class PackedBundle {
    public interface Assets {
        InputStream open(String name) throws IOException;
    }

    final String name;
    final String sha256;
    private final Assets assets;
    private final List<String> parts;
    private final long size;
    private final long cacheBytes;

    /** @param cacheBytes the size of the weight cache that the first load will write */
    public PackedBundle(Assets assets, List<String> parts, String name, String sha256, long size, long cacheBytes) {
        this.assets = assets;
        this.parts = parts;
        this.name = name;
        this.sha256 = sha256;
        this.size = size;
        this.cacheBytes = cacheBytes;
    }

    /** The storage that the first start takes. */
    public long roomBytes() {
        return size + cacheBytes;
    }

    /**
     * Writes the bundle to {@code target}, which exists only once its SHA-256 has been checked. What is written stays
     * in {@code folder} if this is stopped or the process is killed, and the next call goes on from there.
     */
    void assemble(File folder, File target, ModelStore.Progress progress) throws IOException {
        File partial = new File(folder, sha256);
        if (!partial.exists() || partial.length() > size) {
            Disk.delete(folder); // which may hold a part of the previous version's bundle
        }
        Files.createDirectories(folder.toPath());
        boolean resumed = partial.length() > 0;
        Disk.requireSpace(folder, roomBytes() - partial.length(), "Setting up the model");
        if (complete(partial, progress)) {
            Files.move(partial.toPath(), target.toPath(), StandardCopyOption.ATOMIC_MOVE);
            return;
        }
        Files.delete(partial.toPath());
        if (!resumed) {
            throw new ChatException("The model that came with the app is damaged. Install the app again.");
        }
        assemble(folder, target, progress); // Starts over: after a loss of power, the kept part can end in zeros.
    }

    /** Appends what the file lacks, and returns whether it then has the right hash. */
    private boolean complete(File partial, ModelStore.Progress progress) throws IOException {
        Hashing hashing = new Hashing(progress);
        try (FileOutputStream out = new FileOutputStream(partial, true)) {
            try (InputStream kept = new FileInputStream(partial)) {
                hashing.read(kept, null);
            }
            long toSkip = hashing.bytes;
            for (String part : parts) {
                try (InputStream in = open(part)) {
                    toSkip -= skip(in, toSkip);
                    hashing.read(in, out);
                }
            }
            out.getFD().sync();
        }
        return new BigInteger(1, hashing.digest.digest()).equals(new BigInteger(sha256, 16));
    }

    private InputStream open(String part) throws IOException {
        try {
            return assets.open(part);
        } catch (FileNotFoundException e) { // as when a tool has copied the app to this phone without its packs
            throw new ChatException("A part of the model didn't come with the app. Install the app again.");
        }
    }

    /** Returns the bytes skipped, which are fewer only if the asset has ended. */
    private static long skip(InputStream in, long most) throws IOException {
        long skipped = 0;
        while (skipped < most && in.available() > 0) {
            skipped += in.skip(Math.min(most - skipped, in.available()));
        }
        return skipped;
    }

    private final class Hashing {
        final MessageDigest digest = Disk.sha256();
        long bytes;
        private final byte[] buffer = new byte[1 << 20];
        private final ModelStore.Progress progress;

        Hashing(ModelStore.Progress progress) {
            this.progress = progress;
        }

        /** @param copy where to write what is read, or null */
        void read(InputStream in, OutputStream copy) throws IOException {
            for (int count = in.read(buffer); count >= 0; count = in.read(buffer)) {
                digest.update(buffer, 0, count);
                if (copy != null) {
                    copy.write(buffer, 0, count);
                }
                bytes += count;
                progress.onCopied(State.Phase.ASSEMBLING, (int) Math.min(100, 100 * bytes / size));
            }
        }
    }
}
