<!-- What the app's tests run on. tools.py fetches it. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>mobilize</groupId>
  <artifactId>app-tests</artifactId>
  <version>1</version>
  <dependencies>
    <dependency><groupId>junit</groupId><artifactId>junit</artifactId><version>4.13.2</version></dependency>
    <dependency><groupId>org.robolectric</groupId><artifactId>robolectric</artifactId><version>4.18.1</version></dependency>
    <!-- Android 15, the last that Robolectric runs on Java 17. -->
    <dependency>
      <groupId>org.robolectric</groupId><artifactId>android-all-instrumented</artifactId>
      <version>15-robolectric-14663667-2-i7</version>
    </dependency>
    <!-- The public API of Android 8, and the checker that reads it. -->
    <dependency>
      <groupId>net.sf.androidscents.signature</groupId><artifactId>android-api-level-26</artifactId>
      <version>8.0.0_r2</version><type>signature</type>
    </dependency>
    <dependency>
      <groupId>org.codehaus.mojo</groupId><artifactId>animal-sniffer</artifactId><version>1.24</version>
      <exclusions><exclusion><groupId>org.ow2.asm</groupId><artifactId>*</artifactId></exclusion></exclusions>
    </dependency>
    <!-- The SDK's d8. -->
    <dependency><groupId>com.android.tools</groupId><artifactId>r8</artifactId><version>8.5.35</version></dependency>
  </dependencies>
</project>
