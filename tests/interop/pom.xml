<?xml version="1.0" encoding="UTF-8"?>
<!-- Only names the jars that readers/PaimonReader.java runs with. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>forebay</groupId>
  <artifactId>interop</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <dependencies>
    <dependency>
      <groupId>org.apache.paimon</groupId>
      <artifactId>paimon-bundle</artifactId>
      <version>2.1.0</version>
      <exclusions>
        <!-- The bundle already holds them. -->
        <exclusion>
          <groupId>org.apache.paimon</groupId>
          <artifactId>*</artifactId>
        </exclusion>
      </exclusions>
    </dependency>
    <!-- Paimon's Parquet reader loads Hadoop classes, which this has in one jar. -->
    <dependency>
      <groupId>io.trino.hadoop</groupId>
      <artifactId>hadoop-apache</artifactId>
      <version>3.3.5-1</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-nop</artifactId>
      <version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
