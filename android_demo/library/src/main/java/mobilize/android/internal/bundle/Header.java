package mobilize.android.internal.bundle;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.security.MessageDigest;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import mobilize.android.MobilizeException;
import mobilize.android.MobilizeException.Kind;
import mobilize.android.internal.base.Disk;
import mobilize.android.internal.base.Shared;

/** The table of sections at the start of a .litertlm file. */
public final class Header {
    private static final String MAGIC = "LITERTLM";
    private static final int TABLE_START = 32;
    private static final int STRING_VALUE = 9;

    static final class Section {
        // LiteRT-LM's numbers for the kinds of section.
        static final int DATA = 1;
        static final int GRAPH = 3;
        static final int SENTENCEPIECE = 4;
        static final int METADATA = 5;
        static final int TOKENIZER = 6;
        static final int WEIGHTS = 7;

        int kind;
        long begin;
        long end;
        Map<String, String> items;
    }

    public final File file;
    final List<Section> sections = new ArrayList<>();
    private final Map<String, String> items;

    /** Refuses a file that is no bundle, or is cut short. Other damage causes an IndexOutOfBoundsException. */
    Header(File file) throws IOException {
        this.file = file;
        if (!file.canRead()) {
            throw new IOException(file + " doesn't exist, or this app may not read it");
        } else if (file.length() < TABLE_START || !MAGIC.equals(new String(read(0, MAGIC.length()).array(), UTF_8))) {
            throw new MobilizeException(Kind.DAMAGED, "This is not a LiteRT-LM bundle. Choose a .litertlm file.");
        }
        long end = read(TABLE_START - Long.BYTES, TABLE_START).getLong();
        if (end <= TABLE_START || end > Math.min(file.length(), Shared.MAX_HEADER_BYTES)) {
            throw damaged("its header is cut short");
        }
        FlatBuffer table = new FlatBuffer(read(TABLE_START, end));
        items = itemsOf(table, table.child(table.root(), 0));
        int entries = table.child(table.child(table.root(), 1), 0);
        for (int i = 0; i < table.length(entries); i++) {
            int entry = table.tableAt(entries, i);
            Section section = new Section();
            section.items = itemsOf(table, entry);
            section.begin = table.getLong(entry, 1);
            section.end = table.getLong(entry, 2);
            section.kind = table.getByte(entry, 3);
            if (section.begin < 0 || section.end < section.begin || section.end > file.length()) {
                throw damaged("it is cut short at " + file.length() + " bytes");
            }
            sections.add(section);
        }
    }

    /** mobilize writes a hash of the contents here, and other tools a random number. */
    public String uuid() {
        return items.getOrDefault("uuid", "");
    }

    /** Reads the whole file, if mobilize made it, and checks it against the hash in its header. */
    public void requireWhole(Disk.Blocks afterEach) throws IOException {
        if (!Shared.AUTHOR.equals(items.get("Authors")) || !Shared.NO_TIME.equals(items.get("creation_timestamp"))) {
            return;
        }
        MessageDigest digest = Disk.sha256();
        long end = Collections.max(sections, (one, other) -> Long.compare(one.end, other.end)).end;
        Disk.readBlocks(file, sections.get(0).begin, end, (buffer, count) -> {
            digest.update(buffer, 0, count);
            afterEach.take(buffer, count);
        });
        ByteBuffer hash = ByteBuffer.wrap(digest.digest());
        // Six of a UUID's bits give its version and its variant.
        UUID found = new UUID(hash.getLong() & ~0xf000L | 0x4000L, hash.getLong() & ~(3L << 62) | 1L << 63);
        if (!found.toString().equals(uuid())) {
            throw damaged("its contents differ from the hash in its header");
        }
    }

    /** The content of the first section of this kind, or nothing. A null {@code name} matches any. */
    byte[] content(int kind, String name) throws IOException {
        for (Section section : sections) {
            if (section.kind == kind && (name == null || name.equals(section.items.get("name")))) {
                if (section.end - section.begin > Shared.MAX_METADATA_BYTES) {
                    throw damaged("a section claims " + (section.end - section.begin) + " bytes");
                }
                return read(section.begin, section.end).array();
            }
        }
        return new byte[0];
    }

    private ByteBuffer read(long begin, long end) throws IOException {
        byte[] bytes = new byte[(int) (end - begin)];
        try (RandomAccessFile in = new RandomAccessFile(file, "r")) {
            in.seek(begin);
            in.readFully(bytes);
        }
        return ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN);
    }

    /** The strings among the key-value pairs in a table's first field. */
    private static Map<String, String> itemsOf(FlatBuffer table, int owner) {
        Map<String, String> found = new HashMap<>();
        int pairs = owner == 0 ? 0 : table.child(owner, 0);
        for (int i = 0; i < table.length(pairs); i++) {
            int pair = table.tableAt(pairs, i);
            if (table.getByte(pair, 1) == STRING_VALUE) {
                found.put(table.getString(pair, 0), table.getString(table.child(pair, 2), 0));
            }
        }
        return found;
    }

    static MobilizeException damaged(String why) {
        return new MobilizeException(Kind.DAMAGED, "The bundle is damaged: " + why + ". Copy it to this phone again.");
    }
}
