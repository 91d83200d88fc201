package mobilize.chat.engine;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.io.FileInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.attribute.BasicFileAttributes;
import java.util.Arrays;
import java.util.UUID;
import java.util.zip.CRC32;

/**
 * The files into which the runtime repacks a bundle's weights at its first load, and from which it then computes.
 *
 * <p>The runtime doesn't check them, and a damaged or stale cache gives wrong answers with no error. As a workaround, a
 * cache gets a seal, which is a file of its checksums, after a load. It is used only while it matches that seal.
 */
final class WeightCache {
    /** With less than this free after a build, a write may have failed. */
    private static final long FULL_DISK_BYTES = 64 << 10;

    private final File folder;
    private final long installedAt;

    /** @param installedAt stands for the runtime's build, which is a part of the APK */
    WeightCache(File folder, long installedAt) {
        this.folder = folder;
        this.installedAt = installedAt;
    }

    /** Loads a model from its cache, built if need be. Deletes other bundles' caches, so no engine may be open. */
    Engine load(Model model, Backend backend, Bot bot) throws IOException {
        File own = new File(folder, identity(model));
        if (!own.exists()) {
            clear();
        }
        File files = new File(own, backend.name());
        File seal = new File(own, backend.name() + ".seal");
        boolean whole = isWhole(files, seal);
        // Building a cache first hashes the whole bundle. A phone whose GPU always fails would do that at every start,
        // so if only the CPU has a sealed cache, the check waits until the GPU has loaded the model.
        boolean checkAfterLoad = backend == Backend.GPU && !seal.exists() && new File(own, "CPU.seal").exists();
        if (!whole) {
            Disk.delete(seal);
            Disk.delete(files);
            if (!checkAfterLoad) {
                requireUndamaged(model);
            }
            makeRoom(files, CacheSize.of(model, backend));
        }
        String[] before = names(files);
        Engine engine = null;
        try {
            engine = new Engine(model, backend, bot, files);
            if (checkAfterLoad) {
                requireUndamaged(model);
            }
            // The runtime names the files after the first bundle that the process saw at this path. If the user picked
            // another, the next process writes new files, which need a new seal.
            if ((!whole || !Arrays.equals(before, names(files))) && files.getUsableSpace() >= FULL_DISK_BYTES) {
                Disk.replace(seal, checksums(files));
            }
            return engine;
        } catch (IOException e) {
            if (engine != null) {
                engine.close();
            }
            Disk.delete(files);
            throw e;
        }
    }

    void clear() {
        Disk.delete(folder);
    }

    /** Checks the bundle's hash. If it fails, all caches go, since a load from a sealed one skips this check. */
    private void requireUndamaged(Model model) throws IOException {
        try {
            model.header.requireWhole();
        } catch (ChatException e) {
            clear();
            throw e;
        }
    }

    private void makeRoom(File files, long needed) throws IOException {
        Files.createDirectories(files.toPath());
        if (files.getUsableSpace() < needed) {
            clear(); // which gives up the other backend's cache
            Files.createDirectories(files.toPath());
        }
        Disk.requireSpace(files, needed, "The model's weight cache");
    }

    private String identity(Model model) throws IOException {
        BasicFileAttributes file = Files.readAttributes(model.file.toPath(), BasicFileAttributes.class);
        Object[] parts = {model.header.uuid, model.file, file.size(), file.lastModifiedTime(), installedAt};
        return UUID.nameUUIDFromBytes(Arrays.toString(parts).getBytes(UTF_8)).toString();
    }

    private static boolean isWhole(File files, File seal) {
        try {
            return seal.length() > 0 && Arrays.equals(Files.readAllBytes(seal.toPath()), checksums(files));
        } catch (IOException e) {
            return false;
        }
    }

    private static String[] names(File files) throws IOException {
        String[] names = files.list();
        if (names == null) {
            throw new IOException("Can't read " + files);
        }
        Arrays.sort(names);
        return names;
    }

    /** A line for each file, with its CRC-32, its size and its name. */
    private static byte[] checksums(File files) throws IOException {
        StringBuilder lines = new StringBuilder();
        byte[] buffer = new byte[1 << 20];
        for (String name : names(files)) {
            File file = new File(files, name);
            CRC32 crc = new CRC32();
            try (InputStream in = new FileInputStream(file)) {
                for (int count = in.read(buffer); count >= 0; count = in.read(buffer)) {
                    crc.update(buffer, 0, count);
                }
            }
            lines.append(crc.getValue()).append(' ').append(file.length()).append(' ').append(name).append('\n');
        }
        return lines.toString().getBytes(UTF_8);
    }
}
