package mobilize.chat.engine;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.security.MessageDigest;
import java.util.ArrayList;
import java.util.List;
import java.util.UUID;
import org.json.JSONException;
import org.json.JSONObject;

/** The table of sections at the start of a .litertlm file, and the manifest. */
final class BundleHeader {
    static final String MAGIC = "LITERTLM";
    private static final String MANIFEST = "mobilize.manifest";
    private static final String NO_TIME = "1970-01-01T00:00:00+00:00";
    private static final int TABLE_START = 32;
    private static final int MAX_HEADER_BYTES = 1 << 20;
    private static final int MAX_MANIFEST_BYTES = 16 << 20;
    private static final int STRING_VALUE = 9;

    static final class Section {
        static final int GRAPH = 3;
        static final int WEIGHTS = 7;

        final int kind;
        final long begin;
        final long end;

        Section(int kind, long begin, long end) {
            this.kind = kind;
            this.begin = begin;
            this.end = end;
        }
    }

    final List<Section> sections = new ArrayList<>();
    /** Empty for another tool's bundle. */
    final JSONObject manifest;
    /** mobilize writes a hash of the contents here, and other tools a random number. */
    final String uuid;

    private final File bundle;
    private final FlatBuffer table;
    private final boolean uuidIsHash;

    /** Reads a bundle's header and manifest, and refuses a file that is cut short. */
    BundleHeader(File bundle) throws IOException {
        this.bundle = bundle;
        try (RandomAccessFile file = new RandomAccessFile(bundle, "r")) {
            if (file.length() < TABLE_START || !MAGIC.equals(text(read(file, 0, MAGIC.length())))) {
                throw notABundle();
            }
            long end = read(file, TABLE_START - 8, 8).getLong();
            if (end <= TABLE_START || end > Math.min(file.length(), MAX_HEADER_BYTES)) {
                throw damaged("its header is cut short");
            }
            table = new FlatBuffer(read(file, TABLE_START, (int) end - TABLE_START));
            int system = table.child(table.root(), 0);
            uuid = item(system, "uuid");
            uuidIsHash = item(system, "Authors").equals("mobilize")
                    && item(system, "creation_timestamp").equals(NO_TIME);
            manifest = readSections(file);
        } catch (IndexOutOfBoundsException | JSONException e) {
            throw damaged("its header or manifest can't be read");
        }
    }

    static ChatException notABundle() {
        return new ChatException("This is not a LiteRT-LM bundle. Choose a .litertlm file.", true);
    }

    /** Reads the whole file, if mobilize made it, and checks it against the hash in its header. */
    void requireWhole() throws IOException {
        if (!uuidIsHash) {
            return;
        }
        long end = 0;
        for (Section section : sections) {
            end = Math.max(end, section.end);
        }
        try (RandomAccessFile file = new RandomAccessFile(bundle, "r")) {
            MessageDigest digest = Disk.sha256();
            byte[] buffer = new byte[1 << 20];
            file.seek(sections.get(0).begin);
            for (long left = end - sections.get(0).begin; left > 0; left -= buffer.length) {
                int count = (int) Math.min(left, buffer.length);
                file.readFully(buffer, 0, count);
                digest.update(buffer, 0, count);
            }
            ByteBuffer hash = ByteBuffer.wrap(digest.digest());
            // Six of a UUID's bits give its version and its variant.
            UUID found = new UUID(hash.getLong() & ~0xf000L | 0x4000L, hash.getLong() & ~(3L << 62) | 1L << 63);
            if (!found.toString().equals(uuid)) {
                throw damaged("its contents differ from the hash in its header");
            }
        }
    }

    /** Fills {@link #sections}, and returns the manifest. */
    private JSONObject readSections(RandomAccessFile file) throws IOException, JSONException {
        JSONObject found = new JSONObject();
        int listing = table.child(table.child(table.root(), 1), 0);
        for (int i = 0; i < table.length(listing); i++) {
            int entry = table.tableAt(listing, i);
            long begin = table.getLong(entry, 1);
            long end = table.getLong(entry, 2);
            if (begin < 0 || end < begin || end > file.length()) {
                throw damaged("it is cut short at " + file.length() + " bytes");
            }
            sections.add(new Section(table.getByte(entry, 3), begin, end));
            if (item(entry, "name").equals(MANIFEST)) {
                if (end - begin > MAX_MANIFEST_BYTES) {
                    throw damaged("its manifest is larger than 16 MiB");
                }
                found = Json.parse(text(read(file, begin, (int) (end - begin))));
            }
        }
        if (sections.isEmpty()) {
            throw damaged("it has no sections");
        }
        return found;
    }

    /** Looks up a string among the key-value pairs in a table's first field. Empty if the key is absent. */
    private String item(int owner, String key) {
        int items = owner == 0 ? 0 : table.child(owner, 0);
        for (int i = 0; i < table.length(items); i++) {
            int item = table.tableAt(items, i);
            if (table.getByte(item, 1) == STRING_VALUE && table.getString(item, 0).equals(key)) {
                return table.getString(table.child(item, 2), 0);
            }
        }
        return "";
    }

    private static ByteBuffer read(RandomAccessFile file, long offset, int size) throws IOException {
        byte[] bytes = new byte[size];
        file.seek(offset);
        file.readFully(bytes);
        return ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN);
    }

    private static String text(ByteBuffer bytes) {
        return new String(bytes.array(), UTF_8);
    }

    private static ChatException damaged(String why) {
        return new ChatException("The bundle is damaged: " + why + ". Copy it to this phone again.", true);
    }
}
